"""Write files whole, and never through a link. The folder may be anyone's."""

import os
from collections.abc import Mapping
from pathlib import Path

from narrowbench.reports.results.errors import ReportError


def require_plain(folder: Path, name: str) -> None:
    """Raise unless the way from `folder` to this file has only real folders and a real file."""
    path = folder
    if folder.exists() and not folder.is_dir():
        raise ReportError(f"--out {folder} is a file, not a folder")
    for part in (parts := Path(name).parts):
        is_last = (path := path / part) == folder.joinpath(*parts)
        if path.is_symlink():
            raise ReportError(f"{path} is a link, and narrowbench writes through none; remove it")
        if path.exists() and not (path.is_file() if is_last else path.is_dir()):
            raise ReportError(f"{path} is not a {'file' if is_last else 'folder'}; remove it")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write each file beside its place, and then rename them all. A failure changes none."""
    for name in files:
        require_plain(folder, name)
    drafts: dict[Path, Path] = {}
    try:
        for name, data in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{os.urandom(6).hex()}.draft")
            with drafts[path].open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    write_files(path.parent, {path.name: data})
