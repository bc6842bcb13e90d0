"""The files that are pinned beside the wheels, from a server on the loopback address."""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import zstandard

from narrowbench.harness.records.downloads import CUBINS, CUDA_COMPAT
from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.downloads import cubins, cuda_compat
from narrowbench.matrix.downloads.cubins import CubinSet
from narrowbench.matrix.execution.installing import Downloads
from narrowbench.matrix.runners import HostGpu, Launch, inside
from tests.support import ROOT
from tests.support.folder_index import FolderIndex

(VLLM,) = load_matrix().select(["vllm"])
FILES = {"gemm.cubin": b"a kernel", "include/meta.h": b"a header"}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def served(tmp_path, monkeypatch):
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in (cubins.SERVER_VARIABLE, cuda_compat.CHANNEL_VARIABLE):
            monkeypatch.setenv(name, f"http://user:secret@127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield folder
        server.shutdown()


def serve_cubins(served, folder="set/", files=FILES):
    listed = "".join(f"{sha256(data)}  {name}\n" for name, data in files.items()).encode()
    for name, data in (files | {"checksums.txt": listed}).items():
        (served / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (served / folder / name).write_bytes(data)
    return CubinSet("none:", folder, sha256(listed))


def cached():
    root = cubins.cubin_root()
    return {str(x.relative_to(root)): x.read_bytes() for x in root.rglob("*") if x.is_file()}


@pytest.mark.parametrize("with_kernels", [True, False])
def test_cubins_are_fetched_once_and_hopper_takes_only_the_headers(served, with_kernels):
    downloads = Downloads(VLLM, False, [serve_cubins(served)], with_kernels)
    assert downloads.folders() == {}
    downloads.fetch(print)
    assert cached()["set/include/meta.h"] == b"a header"
    assert cached().get("set/gemm.cubin") == (b"a kernel" if with_kernels else None)
    shutil.rmtree(served)
    downloads.fetch(pytest.fail)
    assert downloads.folders() == {CUBINS: cubins.cubin_root()}


@pytest.mark.parametrize("name", ["checksums.txt", "gemm.cubin"])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_file_without_its_hash_is_not_stored_and_the_run_goes_on(served, capsys, name, is_lost):
    downloads = Downloads(VLLM, False, [serve_cubins(served)], True)
    (served / "set" / name).write_bytes(b"something else")
    if is_lost:
        (served / "set" / name).unlink()
    downloads.fetch(print)
    said = capsys.readouterr().err
    cause = "could not be fetched (status 404)" if is_lost else "does not have its pinned hash"
    assert f"goes without FlashInfer's cubins: {name} {cause}" in said
    assert "secret" not in said
    assert (f"set/{name}" in cached(), downloads.folders()) == (False, {})


def test_a_list_cannot_lead_out_of_the_cache(served):
    with pytest.raises(SetupError, match="leads outside"):
        serve_cubins(served, files={"../up.h": b""}).fetch(with_kernels=True)
    assert list(cached()) == ["set/checksums.txt"]


@pytest.mark.slow
def test_an_export_carries_the_cubins_that_the_wheel_pins(served, tmp_path, monkeypatch):
    sets = {"BMM": serve_cubins(served, "bmm/"), "GEMM": serve_cubins(served, "gemm/")}
    artifacts = ""
    for name, field in (("ArtifactPath", "folder"), ("CheckSumHash", "sha256")):
        artifacts += f"class {name}:\n"
        artifacts += "".join(
            f"    TRTLLM_GEN_{kind}: str = {getattr(own, field)!r}\n" for kind, own in sets.items()
        )
    files = {
        "flashinfer/__init__.py": "raise ImportError('this would take seconds')",
        "flashinfer/artifacts.py": artifacts,
        "flashinfer/jit/cubin_loader.py": 'get("FLASHINFER_CUBINS_REPOSITORY", "none:")',
    }
    index = FolderIndex(tmp_path, monkeypatch)
    index.add("flashinfer-python", "1.0", files=files)
    (tmp_path / "matrix.toml").write_text(
        '[vendors.toy]\ndefault = "1.0"\nlibraries = []\nimplementations = []\n'
        'versions."1.0".requires = ["flashinfer-python==1.0"]\n'
    )
    monkeypatch.setenv("NARROWBENCH_MATRIX", str(tmp_path / "matrix.toml"))
    monkeypatch.setenv("PIP_INDEX_URL", index.folder.as_uri())
    assert cli.main(["lock"]) == cli.main(["export", "toy", f"--out={tmp_path / 'stick'}"]) == 0
    fetched = cached()
    assert {"bmm/gemm.cubin", "gemm/include/meta.h"} < fetched.keys()

    shutil.rmtree(served)
    monkeypatch.setenv("NARROWBENCH_CACHE", str(tmp_path / "offline"))
    assert cli.main(["import", str(tmp_path / "stick")]) == 0
    assert cached() == fetched


def serve_compat(served, monkeypatch):
    plain, package = io.BytesIO(), served / "linux-64" / cuda_compat.PACKAGE
    with tarfile.open(fileobj=plain, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("cuda-compat/libcuda.so.1"))
    package.parent.mkdir()
    with zipfile.ZipFile(package, "w") as outer:
        outer.writestr(f"pkg-{package.stem}.tar.zst", zstandard.compress(plain.getvalue()))
    monkeypatch.setattr(cuda_compat, "SHA256", sha256(package.read_bytes()))


def test_the_compatibility_libraries_are_unpacked_and_mounted_read_only(
    served, monkeypatch, tmp_path
):
    serve_compat(served, monkeypatch)
    downloads = Downloads(VLLM, True, [], False)
    downloads.fetch(print)
    folder = downloads.folders()[CUDA_COMPAT]
    assert [file.name for file in folder.iterdir()] == ["libcuda.so.1"]
    assert downloads.files() == [cuda_compat.package_file()]

    launch = Launch(tmp_path, tmp_path, tmp_path, tmp_path, None, downloads=downloads.folders())
    target = inside.variables(launch)[CUDA_COMPAT]
    assert (folder, target, True) in inside.mounts(launch)
    assert target.endswith(f"/{cuda_compat.VERSION}")


@pytest.mark.parametrize(
    ("env", "name", "cuda", "is_needed"),
    [
        ("vllm", "NVIDIA H100", (13, 0), True),
        ("vllm", "NVIDIA H100", (13, 2), False),
        ("vllm", "NVIDIA GeForce RTX 5090", (13, 0), False),
        ("sglang", "NVIDIA H100", (13, 0), False),
    ],
)
def test_they_are_used_only_where_the_driver_is_too_old(env, name, cuda, is_needed, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    (chosen,) = load_matrix().select([env])
    assert cuda_compat.is_needed(chosen, HostGpu("GPU-1", name, "9.0", cuda)) is is_needed


@pytest.mark.parametrize(("status", "version"), [(0, "595.1"), (803, "None")])
def test_a_worker_takes_them_only_if_cuda_starts_with_them(tmp_path, status, version):
    (folder := tmp_path / "595.1").mkdir()
    source = f"int cuInit(int flags) {{ return {status}; }}"
    build = ["cc", "-shared", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    program = "from narrowbench.harness.worker import cuda_compat as c\n"
    program += "c.enable(); import os; path = 'LD_LIBRARY_PATH'\n"
    program += "os.environ[path] = '/opencv:' + os.getenv(path, ''); print(c.version_in_use())"
    variables = os.environ | {CUDA_COMPAT: str(folder)}
    said = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=variables)
    assert said.decode().splitlines()[-1] == version
