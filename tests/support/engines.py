"""Real engines with a small environment, from a real private index on loopback.

Its one wheel points Python at the torch that these tests run on, so an image builds in seconds.
NARROWBENCH_TEST_ENGINES names the engines to test.
"""

import base64
import hashlib
import os
import ssl
import subprocess
import sysconfig
import threading
import zipfile
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.runners import docker_engine
from narrowbench.matrix.runners.inside import LEASE_LABEL
from tests.support import ROOT, copy_checkout, edit, narrowbench

TOKEN, SECRET_PATH = "s3cr3t-t0ken", "t34m-r3p0"
SITE = sysconfig.get_path("purelib")
SLOW_KERNEL = ROOT / "tests/user_files/slow_kernel.py"
SMALL_MATRIX = """
[vendors.small]
default = "1.0"
libraries = ["borrowed-torch"]
implementations = ["torch/compiled"]
versions."1.0" = { requires = ["borrowed-torch==1.0"] }
"""
# A CI machine may have hybrid cgroups, which crun refuses, and a root that cannot raise its limits.
_PODMAN_SETTINGS = f"""
[containers]
volumes = ["{SITE}:{SITE}:ro"]
env = ["OMP_NUM_THREADS=1"]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
"""
APPTAINER_SETTINGS = {
    "APPTAINER_BIND": f"{SITE}:{SITE}:ro",
    "APPTAINERENV_OMP_NUM_THREADS": "1",  # As outside: the other cores have their own tests.
    "APPTAINER_USERNS": "1",  # As for any user but root.
    "APPTAINER_MKSQUASHFS_ARGS": "-comp lz4 -no-duplicates",
}
BASE = "narrowbench-test-base:latest"


def slow_run(*ms, impl="slow/*"):
    shapes = (f"--shape={m}x128" for m in ms)
    return ["--suite=fp8-quant", *shapes, "--kernel", SLOW_KERNEL, f"--impl={impl}"]


def jittery_run(*ms):
    """For the stub worker, which makes up the noise."""
    shapes = (f"--shape={m}x128" for m in ms)
    kernel = ROOT / "tests/user_files/jittery_kernel.py"
    return ["--suite=fp8-quant", *shapes, "--kernel", kernel, "--impl=mine/*", "--rounds=3"]


def require_engine(name):
    if name not in os.environ.get("NARROWBENCH_TEST_ENGINES", "").split():
        pytest.skip(f"add {name} to NARROWBENCH_TEST_ENGINES to test it")


class _Private(SimpleHTTPRequestHandler):
    def send_head(self):
        expected = base64.b64encode(f"reader:{TOKEN}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {expected}":
            return self.send_error(401)
        return super().send_head()

    def log_message(self, *arguments):
        pass


def _write_wheel(folder):
    folder.mkdir(parents=True)
    wheel, info = folder / "borrowed_torch-1.0-py3-none-any.whl", "borrowed_torch-1.0.dist-info"
    files = {
        "borrowed.pth": f"{SITE}\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: borrowed-torch\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    link = f"{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    (folder / "index.html").write_text(f'<a href="{link}">{wheel.name}</a>')


@pytest.fixture(scope="session")
def private_index(tmp_path_factory):
    """The variables that reach it."""
    folder, authority = tmp_path_factory.mktemp("index"), trustme.CA()
    _write_wheel(folder / SECRET_PATH / "borrowed-torch")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Private, directory=folder)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://reader:{TOKEN}@127.0.0.1:{server.server_port}/{SECRET_PATH}/"
        yield {"NARROWBENCH_INDEX_URL": url, "NARROWBENCH_INDEX_CERT": str(folder / "ca.pem")}
        server.shutdown()


@dataclass(frozen=True)
class Small:
    """A checkout with the environment `small`, in a matrix of the user's own."""

    root: Path
    variables: dict

    def environ(self, **more):
        return {name: str(v) for name, v in (os.environ | self.variables | more).items()}

    def __call__(self, *arguments, **more):
        return narrowbench(*arguments, root=self.root, env=self.environ(**more))

    def shell(self, *command):
        options = {"capture_output": True, "check": True, "env": self.environ()}
        return subprocess.run(command, **options).stdout


@pytest.fixture(scope="session")
def small(tmp_path_factory, private_index):
    folder = tmp_path_factory.mktemp("small")
    root = copy_checkout(folder / "checkout")
    edit(root / "matrix/matrix.toml", '["numpy", "nvidia-ml-py"]', "[]")
    (folder / "mine.toml").write_text(SMALL_MATRIX)
    (folder / "containers.conf").write_text(_PODMAN_SETTINGS)
    # Docker needs BuildKit for a private index.
    (folder / "docker/cli-plugins").mkdir(parents=True)
    (folder / "docker/config.json").write_text("{}")
    if buildx := os.environ.get("NARROWBENCH_TEST_BUILDX"):
        (folder / "docker/cli-plugins/docker-buildx").symlink_to(buildx)
    variables = private_index | {
        "NARROWBENCH_MATRIX": folder / "mine.toml",
        "NARROWBENCH_CACHE": folder / "a cache, with: marks",
        "NARROWBENCH_BASE_IMAGE": BASE,
        "CONTAINERS_CONF": folder / "containers.conf",
        **APPTAINER_SETTINGS,
        **({"DOCKER_CONFIG": folder / "docker"} if buildx else {}),
    }
    found = Small(root, variables)
    locked = found("lock")
    assert locked.returncode == 0, locked.stderr
    return found


@pytest.fixture(scope="session")
def base_image(tmp_path_factory):
    """The recipe's steps up to its Debian packages, so that no later build need fetch them."""
    base = os.environ.get("NARROWBENCH_BASE_IMAGE")
    recipe = (ROOT / "docker/Dockerfile").read_text().partition("\nENV ")[0].encode()
    build = ["docker", "build", "-q", "-t", BASE, *[f"--build-arg=BASE_IMAGE={base}"] * bool(base)]
    # One process of the tests builds it, and the others then find it in Docker's cache.
    with holding(tmp_path_factory.getbasetemp().parent / "base.lock"):
        subprocess.run([*build, "-"], input=recipe, check=True)
    return BASE


@pytest.fixture(scope="session")
def base_archive(tmp_path_factory, request):
    require_engine("docker")
    base = request.getfixturevalue("base_image")
    archive = tmp_path_factory.mktemp("base") / "base.tar"
    subprocess.run(["docker", "save", "-o", archive, base], check=True)
    return archive


@pytest.fixture(scope="session")
def built(small, request):
    """Builds `small` for a runner, once. Gives its tag or path, and its ID."""
    done = {}

    def build(kind):
        if kind != "venv":
            require_engine(kind)
            archive = request.getfixturevalue("base_archive")
        if kind not in done:
            if kind == "podman":
                small.shell("podman", "load", "-qi", archive)
            result = small("build", "small", "--runner", kind)
            assert result.returncode == 0, result.stderr
            done[kind] = result.stdout.strip().rsplit(" ", 1)
        return done[kind]

    return build


def build_image(env):
    if env not in os.environ.get("NARROWBENCH_TEST_IMAGES", "").split():
        pytest.skip(f"set NARROWBENCH_TEST_IMAGES={env} to build and test its image")
    result = narrowbench("build", env)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()[1]


@pytest.fixture(scope="session")
def image_id(request):
    if "torch" in os.environ.get("NARROWBENCH_TEST_IMAGES", "").split():
        request.getfixturevalue("base_image")
    return build_image("torch")


@pytest.fixture
def containers(private_cache):
    """Lists this test's Docker containers, by their leases. Other tests share the engine."""
    engine = docker_engine.connect().api

    def leases():
        found = engine.containers(all=True, filters={"label": LEASE_LABEL})
        paths = (Path(item["Labels"][LEASE_LABEL]) for item in found)
        return [path for path in paths if path.is_relative_to(private_cache)]

    return leases
