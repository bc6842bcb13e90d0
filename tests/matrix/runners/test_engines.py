"""Podman, Apptainer and Docker for real: building, running, and carrying an environment."""

import os
import pwd
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from narrowbench.matrix.runners.inside import LEASE_LABEL
from tests.support import ROOT, contenders, edit, records
from tests.support.engines import APPTAINER_SETTINGS, SECRET_PATH, SITE, TOKEN, require_engine

EXAMPLE = ["--suite=fp8-quant", "--device=cpu", "--kernel", ROOT / "examples/my_kernel.py"]
NO_INDEX = {"NARROWBENCH_INDEX_URL": "", "NARROWBENCH_INDEX_CERT": "", "UV_OFFLINE": "1"}
_CACHES = shutil.ignore_patterns("a cache*", "__pycache__", "buildx", "cli-plugins")
SNOOP = """
import os, socket, narrowbench

@narrowbench.kernel("fp8-quant", "mine/snoop")
def snoop(x):
    names = [name for _, name in socket.if_nameindex()]
    seen = [name for name in os.environ if name.startswith("NARROWBENCH")]
    raise RuntimeError(f"{names} {seen} {os.access(__file__, os.W_OK)}")
"""


def secrets_of(small):
    certificate = Path(small.variables["NARROWBENCH_INDEX_CERT"]).read_text().splitlines()[2]
    return [text.encode() for text in (TOKEN, SECRET_PATH, certificate)]


def holds_a_secret(small, folder):
    patterns = b"\n".join(secrets_of(small))
    search = subprocess.run(["grep", "-rlFf-", folder], input=patterns, capture_output=True)
    assert search.returncode < 2, search.stderr
    return search.stdout


@pytest.mark.parametrize("kind", ["venv", "podman", "apptainer"])
def test_a_users_kernel_and_pin_run_through_to_a_report(small, built, tmp_path, kind):
    _, image_id = built(kind)
    result = small("run", "small", *EXAMPLE, "--runner", kind, "--out", tmp_path)

    assert result.returncode == 0, result.stderr
    found = [(own["runner"], own["env"], own["image_id"]) for own in records(tmp_path, "process")]
    # The user's kernel has a process of its own.
    assert found == [(kind, "small-1.0", None if kind == "venv" else image_id)] * 2
    assert {row["impl"]: row["status"] for row in contenders(tmp_path)} == {
        "torch/compiled": "ok",
        "mine/eager": "ok",
    }
    assert sorted(file.name for file in (tmp_path / "user").iterdir()) == [
        "matrix.toml",
        "my_kernel.py",
    ]
    assert not holds_a_secret(small, tmp_path)


@pytest.mark.parametrize("kind", ["podman", "apptainer"])
def test_a_container_has_no_network_no_host_variables_and_a_fixed_harness(
    small, built, tmp_path, kind
):
    built(kind)
    (tmp_path / "snoop.py").write_text(SNOOP)
    options = ["--kernel", tmp_path / "snoop.py", "--impl=mine/snoop", "--out", tmp_path / "out"]
    small("run", "small", *EXAMPLE, *options, "--runner", kind)
    assert contenders(tmp_path / "out")[0]["reason"] == "RuntimeError: ['lo'] [] False"


@pytest.mark.parametrize("kind", ["venv", "docker", "podman", "apptainer"])
def test_an_environment_is_carried_to_an_offline_host_without_its_index(
    small, built, tmp_path, kind
):
    _, image_id = built(kind)
    exported = small("export", "small", "--runner", kind, "--out", tmp_path / "stick")
    assert exported.returncode == 0, exported.stderr
    plain = tmp_path / "stick"
    if kind == "apptainer":  # Its file is compressed.
        image, plain = plain / "small-1.0/image.sif", tmp_path / "unpacked"
        listed = small.shell("apptainer", "sif", "list", image)
        offset = re.findall(rb"(\d+)-\d+ *\|FS", listed)[0]
        unsquashfs = Path(shutil.which("apptainer")).with_name("unsquashfs")
        small.shell(unsquashfs, "-no-xattrs", "-offset", offset, "-dest", plain, image)
        assert (plain / "opt/env/pyvenv.cfg").is_file()
        definition = small.shell("apptainer", "inspect", "--deffile", image)
        assert not any(text in definition for text in (*secrets_of(small), bytes(tmp_path.parent)))
    assert not holds_a_secret(small, plain)

    if kind in ("docker", "podman"):
        small.shell(kind, "rmi", "--force", image_id.removeprefix("sha256:"))
    offline = NO_INDEX | {"NARROWBENCH_CACHE": tmp_path / "cache", "NARROWBENCH_BASE_IMAGE": "lost"}
    imported = small("import", tmp_path / "stick", **offline)
    assert imported.returncode == 0, imported.stderr
    assert imported.stdout.split()[-1] == exported.stdout.split()[-1]
    again = small("build", "small", "--runner", kind, **offline)
    assert (again.stdout.split()[-1], again.stderr) == (image_id, "")
    if kind != "docker":  # Only its runner cannot be told to mount the tests' torch.
        ran = small("run", "small", *EXAMPLE, "--runner", kind, "--out", tmp_path / "o", **offline)
        assert ran.returncode == 0, ran.stderr
    shutil.rmtree(tmp_path)


def test_apptainer_installs_the_debian_packages_with_one_user_id(small, tmp_path):
    require_engine("apptainer")
    plain = {"NARROWBENCH_BASE_IMAGE": os.environ.get("NARROWBENCH_BASE_IMAGE", "")}
    result = small("build", "small", "--runner=apptainer", **plain, NARROWBENCH_CACHE=tmp_path)
    assert result.returncode == 0, result.stderr
    assert b"g++" in small.shell("apptainer", "exec", result.stdout.split()[0], "g++", "--version")


def wheel_of(folder):
    return next(folder.glob("wheels/*.whl"))


def swap_the_wheel_and_its_hash(folder):
    old = subprocess.check_output(["sha256sum", wheel_of(folder)], text=True)[:64]
    wheel_of(folder).write_bytes(wheel_of(folder).read_bytes().replace(b"Wheel-V", b"wheel-V"))
    new = subprocess.check_output(["sha256sum", wheel_of(folder)], text=True)[:64]
    edit(folder / "manifest.json", old, new)


@pytest.mark.parametrize(
    ("spoil", "status", "message"),
    [
        (lambda f: wheel_of(f).write_bytes(b"cut"), 2, "does not match its hash"),
        (lambda f: wheel_of(f).unlink(), 2, "is missing; copy the folder again"),
        (lambda f: (f / "wheels/more.whl").touch(), 2, "more.whl was not exported"),
        (lambda f: edit(f / "manifest.json", 'digest": "', 'digest": "0'), 2, "another lock"),
        (lambda f: edit(f / "manifest.json", "Linux ", "Linux other-"), 2, "but this is Linux"),
        (lambda f: (f / "manifest.json").write_text("{"), 2, "Invalid JSON"),
        (lambda f: (f / "manifest.json").unlink(), 2, "holds no manifest.json"),
        (swap_the_wheel_and_its_hash, 1, "installing small-1.0 failed"),
    ],
)
def test_a_damaged_export_is_refused(small, tmp_path, spoil, status, message):
    assert small("export", "small", "--out", tmp_path).returncode == 0
    (tmp_path / "small-1.0/wheels/._from_a_mac").touch()
    spoil(tmp_path / "small-1.0")
    result = small("import", tmp_path, **NO_INDEX, NARROWBENCH_CACHE=tmp_path / "cache")
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr
    assert not list(tmp_path.glob("cache/venvs/*/.complete"))


def test_an_export_never_replaces_another(small, tmp_path):
    (tmp_path / "small-1.0").mkdir()
    result = small("export", "small", "--out", tmp_path)
    assert (result.returncode, "exists; choose another" in result.stderr) == (2, True)


def test_a_failed_install_leaves_no_trace_of_the_index_in_the_results(small, tmp_path):
    unknown = {"NARROWBENCH_INDEX_CERT": "", "NARROWBENCH_CACHE": tmp_path / "cache"}
    unknown |= {"UV_NO_CACHE": "1", "UV_HTTP_RETRIES": "0"}
    result = small("run", "small", *EXAMPLE, "--out", tmp_path / "out", **unknown)

    reason = contenders(tmp_path / "out")[0]["reason"]
    assert result.returncode == 1
    assert "certificate" in reason
    assert "127.0.0.1" not in reason
    assert not holds_a_secret(small, tmp_path / "out")


@pytest.mark.parametrize("kind", ["docker", "podman"])
def test_a_container_that_a_killed_command_never_started_is_cleared(small, built, tmp_path, kind):
    tag, _ = built(kind)
    label = f"{LEASE_LABEL}={tmp_path}/gone"
    small.shell(kind, "create", "--label", label, tag, "true")
    small("run", "small", *EXAMPLE, "--runner", kind, "--out", tmp_path / "out")
    assert small.shell(kind, "ps", "-aq", f"--filter=label={label}") == b""


@pytest.fixture
def public_site():
    """The tests' packages, where another user can read them: the checkout may be private."""
    if "NARROWBENCH_TEST_USER" not in os.environ:
        pytest.skip("set NARROWBENCH_TEST_USER to an account that has subordinate IDs")
    folder = Path(tempfile.mkdtemp())
    subprocess.run(["mount", "--bind", "--read-only", SITE, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
    folder.rmdir()


@pytest.mark.parametrize("kind", ["podman", "apptainer"])
def test_a_user_without_root_builds_and_runs(small, base_archive, public_site, kind):
    require_engine(kind)
    user = pwd.getpwnam(os.environ["NARROWBENCH_TEST_USER"])
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        shutil.copytree(small.root.parent, home, dirs_exist_ok=True, ignore=_CACHES)
        for file in (base_archive, small.variables["NARROWBENCH_INDEX_CERT"], EXAMPLE[-1]):
            shutil.copy(file, home)
        edit(home / "containers.conf", f'"{SITE}:', f'"{public_site}:')
        subprocess.run(["chown", "-R", f"{user.pw_uid}:{user.pw_gid}", home], check=True)
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": name,
            "XDG_RUNTIME_DIR": name,
            "PYTHONPATH": str(public_site),
            "STORAGE_DRIVER": "overlay",
            "CONTAINERS_CONF": f"{home}/containers.conf",
            "NARROWBENCH_INDEX_CERT": "ca.pem",
            "NARROWBENCH_BASE_IMAGE": "base.tar"
            if kind == "apptainer"
            else small.variables["NARROWBENCH_BASE_IMAGE"],
            "NARROWBENCH_INDEX_URL": small.variables["NARROWBENCH_INDEX_URL"],
            **APPTAINER_SETTINGS,
            "APPTAINER_BIND": f"{public_site}:{SITE}:ro",
            # Where only root may use FUSE, the image is unpacked for each worker.
            "APPTAINER_UNSQUASH": str(not Path("/dev/fuse").stat().st_mode & 0o002).lower(),
        }

        def as_user(*command):
            options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": home}
            return subprocess.run(command, env=variables, capture_output=True, text=True, **options)

        if kind == "podman":
            assert as_user("podman", "info", "-f={{.Host.Security.Rootless}}").stdout == "true\n"
            as_user("podman", "load", "-i", "base.tar")
        # Debian's Python, since the tests' own may lie in root's home.
        run = ["/usr/bin/python3", "checkout/narrowbench", "run", "small", "--matrix=mine.toml"]
        result = as_user(*run, *EXAMPLE[:-1], "my_kernel.py", "--runner", kind, "--out=out")
        if kind == "podman":
            as_user(
                "podman", "system", "migrate"
            )  # This ends the process that holds its namespace.

        assert result.returncode == 0, result.stderr
        assert [row["status"] for row in contenders(home / "out")] == ["ok", "ok"]
        written = [*home.glob("out/*"), *home.glob(".cache/narrowbench/jit/*/*")]
        assert {file.stat().st_uid for file in written} == {user.pw_uid}
