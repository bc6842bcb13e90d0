"""A package index in a folder, with wheels of a few hundred bytes, for the real uv."""

import hashlib
import zipfile


class FolderIndex:
    def __init__(self, folder, monkeypatch):
        self.folder = folder / "index"
        self.folder.mkdir()
        monkeypatch.delenv("NARROWBENCH_INDEX_URL", raising=False)
        monkeypatch.setenv("UV_DEFAULT_INDEX", self.folder.as_uri())
        monkeypatch.setenv("UV_CACHE_DIR", str(folder / "uv"))
        # Every environment has these.
        self.add("numpy", "2.0")
        self.add("nvidia-ml-py", "13.0")

    def add(self, name, *versions, requires=(), files=None):
        (folder := self.folder / name).mkdir(exist_ok=True)
        for version in versions:
            stem = f"{name.replace('-', '_')}-{version}"
            head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            info = {
                "METADATA": head + "".join(f"Requires-Dist: {text}\n" for text in requires),
                "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "RECORD": "",
            }
            held = {f"{stem}.dist-info/{file}": text for file, text in info.items()}
            with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
                for file, text in (held | (files or {})).items():
                    archive.writestr(zipfile.ZipInfo(file), text)
            link = f"{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
            with (folder / "index.html").open("a") as page:
                page.write(f'<a href="{link}">{wheel.name}</a>\n')
