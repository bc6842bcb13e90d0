"""The venv runner's choice of Python, with the real uv and an index in a folder."""

import hashlib
import json
import platform
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.runners import pythons
from narrowbench.matrix.runners.local import VenvRunner
from tests.support import script

REAL, MACHINE = pythons.HOST, platform.machine()
BASE = Path(sys.executable).resolve()
ONLY_THIS_PYTHON = f"cp3{sys.version_info.minor}-none-any"


@pytest.fixture
def runner_for(tmp_path, monkeypatch):
    """On a host whose own Python is too new, with no other on the PATH and none to download."""
    monkeypatch.setattr(pythons, "HOST", "3.15")
    monkeypatch.setattr(pythons, "TESTED", (REAL,))
    monkeypatch.delenv("NARROWBENCH_INDEX_URL", raising=False)
    (tmp_path / "bin").mkdir()
    for name, value in {
        "PATH": tmp_path / "bin",
        "UV_DEFAULT_INDEX": (tmp_path / "index").as_uri(),
        "UV_CACHE_DIR": tmp_path / "uv",
        "UV_PYTHON_INSTALL_DIR": tmp_path / "managed",
        "UV_PYTHON_DOWNLOADS": "never",
    }.items():
        monkeypatch.setenv(name, str(value))

    def make(tag):
        (folder := tmp_path / "index/tiny").mkdir(parents=True)
        wheel = folder / f"tiny-1.0-{tag}.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("tiny.py", "")
            info = "tiny-1.0.dist-info"
            archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0")
            archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
            archive.writestr(f"{info}/RECORD", "")
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        (folder / "index.html").write_text(f'<a href="{wheel.name}#sha256={digest}">tiny</a>')
        return VenvRunner("tiny-1.0", Lock(f"tiny==1.0 --hash=sha256:{digest}\n"))

    return make


def build(runner):
    said = []
    runner.build(said.append)
    subprocess.run([runner.python, "-c", "import tiny"], check=True)
    return "\n".join(said)


def test_a_python_that_fits_is_found_on_the_path(runner_for, tmp_path):
    (tmp_path / f"bin/python{REAL}").symlink_to(BASE)
    said = build(runner_for(ONLY_THIS_PYTHON))
    assert "fetching" not in said
    assert "not tested" not in said


def test_one_without_headers_is_passed_over(runner_for, tmp_path, monkeypatch):
    (tmp_path / f"bin/python{REAL}").symlink_to(BASE)
    assert pythons.has_headers(BASE)
    assert not pythons.has_headers(script(tmp_path / "bare", f"echo {tmp_path}"))
    monkeypatch.setattr(pythons, "has_headers", lambda python: False)
    assert runner_for(ONLY_THIS_PYTHON).python_search().installed() is None


@pytest.mark.slow
def test_otherwise_it_is_fetched_into_the_cache(runner_for, tmp_path, monkeypatch, private_cache):
    with tarfile.open(archive := tmp_path / "python.tar.gz", "w:gz", compresslevel=1) as tar:
        stdlib = f"lib/python{REAL}"
        tar.add(BASE, f"python/bin/python{REAL}")
        unneeded = ("site-packages", "test", "__pycache__")
        tar.add(
            Path(sys.base_prefix, stdlib),
            f"python/{stdlib}",
            filter=lambda item: (
                None
                if item.name.endswith((*unneeded, ".a")) or not (item.isfile() or item.isdir())
                else item
            ),
        )
    major, minor, patch = sys.version_info[:3]
    entry = {"name": "cpython", "arch": {"family": MACHINE}, "os": "linux", "libc": "gnu"}
    entry |= {"major": major, "minor": minor, "patch": patch, "url": archive.as_uri()}
    (tmp_path / "downloads.json").write_text(json.dumps({"only": entry}))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS_JSON_URL", str(tmp_path / "downloads.json"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "automatic")

    assert f"fetching Python {REAL}" in build(runner := runner_for(ONLY_THIS_PYTHON))
    assert runner.python.resolve().is_relative_to(private_cache / "pythons")


def test_if_none_can_be_had_the_error_names_the_one_to_install(runner_for, private_cache):
    with pytest.raises(SetupError, match=rf"lacks wheels for Python 3\.15\. Put python{REAL} on"):
        runner_for(ONLY_THIS_PYTHON).build(print)
    assert not list(private_cache.glob("venvs/*/"))


def test_an_untested_python_that_has_the_wheels_is_the_last_resort(runner_for):
    assert "using Python 3.15, on which tiny-1.0 is not tested" in build(runner_for("py3-none-any"))


def test_a_glibc_that_is_too_old_is_named_with_the_one_needed(runner_for, private_cache):
    have = platform.libc_ver()[1]
    if int(have.split(".")[1]) >= 39:
        pytest.skip("needs a glibc before 2.39")
    message = rf"need glibc 2\.39, and this machine has glibc {have}\. .* --runner docker"
    with pytest.raises(SetupError, match=message):
        runner_for(f"py3-none-manylinux_2_39_{MACHINE}").build(print)
    assert not list(private_cache.glob("venvs/*/"))


def test_wheels_for_another_processor_are_not_blamed_on_glibc(runner_for):
    with pytest.raises(SetupError, match=rf"(?s)no full set of wheels for {MACHINE}.*s390x"):
        runner_for("py3-none-manylinux_2_17_s390x").build(print)
