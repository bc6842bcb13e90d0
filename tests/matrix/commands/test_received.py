"""A results folder may be anyone's, and an output folder may hold the user's own files."""

import errno
import hashlib
import lzma
import os
import shutil
import sys
from pathlib import Path

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.commands.reproduce import open_repeat
from tests.support import ON_STUB, ROOT, edit, narrowbench
from tests.support.stored import row, write

RUN = ["run", "torch", "--suite=fp8-quant", "--shape=1x128", "--impl=torch/compiled", *ON_STUB]
LOCK, HASH = "locks/torch-2.16.0.txt", f"    --hash=sha256:{'0' * 64}"


@pytest.fixture(scope="module")
def stub_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("stored") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWBENCH_CACHE", str(out.parent))
        assert narrowbench(*RUN, "--out", out).returncode == 0
    return out


@pytest.fixture
def folder(stub_run, tmp_path):
    return shutil.copytree(stub_run, tmp_path / "received")


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = cli.main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def change_lock(folder, change):
    old = (folder / LOCK).read_bytes()
    (folder / LOCK).write_bytes(new := change(old.decode()).encode())
    edit(folder / "run.jsonl", *(hashlib.sha256(data).hexdigest() for data in (old, new)))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: f"{text}six==1.16.0 \\\n{HASH}\n",
        # Our own pins, whose source archives would now be built.
        lambda text: f"# Built with: \n{text}",
    ],
)
def test_a_strangers_package_needs_trust_with_no_terminal(folder, command, private_cache, change):
    change_lock(folder, change)
    status, said = command("reproduce", folder)
    assert (status, "add --trust" in said, list(private_cache.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    "line",
    [
        *(f"{HASH}{end}six==1.16.0 \\" for end in "\f\v\x1c\x85\u2028"),
        "# A remark\fsix==1.16.0",
        "six==1.16.0 ; os_name == 'posix' --no-binary :all:",
        "--index-url http://127.0.0.1:1",
        "-r other.txt",
        "six @ file:///six.whl",
        "# Built with: --split-string=sh",
        "# Built with: A=$(id)",
        "six==1.16.0 ; os_name",
    ],
)
def test_a_lock_with_anything_but_pins_is_refused_even_on_trust(folder, command, line):
    change_lock(folder, lambda text: f"{text}{line}\n{HASH}\n")
    status, said = command("reproduce", folder, "--trust")
    assert (status, LOCK in said) == (2, True)


def test_an_installer_gets_only_what_was_parsed(tmp_path):
    Lock(f"# -r a \\\n\nsix==1.16.0 {HASH}\n  # via b\n").write_files(tmp_path)
    assert (tmp_path / "requirements.txt").read_text() == f"six==1.16.0 \\\n{HASH}\n"


def test_a_clone_without_links_can_be_reproduced(tmp_path, command):
    published = ROOT / "reports/published"
    for part in ("shared-locks", run := "h200/rht"):
        shutil.copytree(published / part, tmp_path / part, symlinks=True)
    for link in (tmp_path / run / "locks").iterdir():
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    assert command("reproduce", tmp_path / run, "--dry-run")[0] == 0
    shutil.rmtree(tmp_path / "shared-locks")
    assert "stands for a link" in command("reproduce", tmp_path / run, "--dry-run")[1]


def test_a_repeat_gets_the_compatibility_libraries_that_its_pin_needs():
    envs = open_repeat(ROOT / "reports/published/h200", None, []).spec.envs
    assert {env.vendor for env in envs if env.ptx_cuda} == {"vllm"}


@pytest.mark.parametrize(
    ("name", "is_resumed"),
    [
        *((name, False) for name in ("report.md", "pages", "pages/conditions.md")),
        *((name, True) for name in ("logs", "logs/torch-2.16.0.log", "torch-2.16.0.jsonl")),
        ("report.html", True),
    ],
)
def test_nothing_is_written_through_a_link(folder, tmp_path, command, name, is_resumed):
    (folder / "logs/torch-2.16.0.log").touch()
    (folder / name).rename(outside := tmp_path / "outside")
    (folder / name).symlink_to(outside)
    before = contents(tmp_path)
    action = [*RUN, "--resume", "--rounds=2"] if is_resumed else ["report", folder]
    status, said = command(*action, "--out", folder)
    assert (status, "is a link" in said, contents(tmp_path)) == (2, True, before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("index.html", ["--format=html", "--format=md"]),
        ("report.md", ["--format=csv", "--format=md"]),
        ("pages/fp8-gemm.md", []),
        ("report.json", ["--format=json"]),
        ("pull-request.md", ["--impl=a/x"]),
    ],
)
def test_a_file_of_the_users_is_refused_before_anything_changes(tmp_path, command, name, options):
    runs = [write(tmp_path / own, [row("a/x", 1), row("b/y", 2)], run=own) for own in "ab"]
    report = ["report", *runs, *options, "--out", out := tmp_path / "site"]
    assert command(*report)[0] == command(*report)[0] == 0
    (out / name).write_text('{"mine": "<title>narrowbench notes</title>"}')
    before = {file: file.stat().st_ino for file in out.rglob("*")}
    status, said = command(*report)
    assert (status, f"{name} was not written by narrowbench" in said) == (2, True)
    assert {file: file.stat().st_ino for file in out.rglob("*")} == before


@pytest.mark.parametrize("run", ["h100/fp8", "h100/advice/gpt-oss-20b/vllm"])
@pytest.mark.slow
def test_every_kind_of_file_that_narrowbench_wrote_is_replaced(tmp_path, command, run):
    out = shutil.copytree(ROOT / "reports/published" / run, tmp_path / "copy")
    formats = (f"--format={name}" for name in ("md", "summary", "html", "csv", "json", "best"))
    report = ["report", out, *formats, "--out", out]
    assert command(*report)[0] == command(*report)[0] == 0


@pytest.mark.parametrize("name", ["logs/torch-2.16.0.log", "pages/fp8-quant.md"])
def test_a_run_refuses_before_it_measures_what_it_would_write_over(tmp_path, command, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("mine")
    assert command(*RUN, "--out", tmp_path)[0] == 2
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_full_disk_leaves_the_old_report_whole(folder, command, monkeypatch):
    before, room = contents(folder), iter([None])

    def sync(descriptor):
        if next(room, "none left"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    status, said = command("report", folder, "--baseline=torch/compiled", "--out", folder)
    assert (status, "No space left" in said, contents(folder)) == (1, True, before)


@pytest.mark.parametrize("active", ["\x1bc", "\x9b2J", "\x08", "\r", "\u202e"])
@pytest.mark.parametrize("is_escaped", [True, False])
@pytest.mark.slow
def test_no_output_has_a_stored_control_character(tmp_path, command, active, is_escaped):
    name = f"mine/a{active}b"
    rows = [row(name, 1, notes=[name], library=name), row("b/y", 2)]
    folder = write(tmp_path, rows, gpu=name, narrowbench_version=name)
    if not is_escaped and not active.isascii():
        edit(folder / "rows.jsonl", f"\\u{ord(active[0]):04x}", active[0])
    formats = (f"--format={name}" for name in ("md", "summary", "csv", "json", "html"))
    for action in (*(["report", x] for x in (*formats, "--impl=mine/*")), ["compare", folder]):
        said = command(*action, folder)[1]
        assert active[0] not in said.replace("\r\n", "\n"), action
    assert ascii(active)[1:-1] in command("report", folder, "--impl=mine/*")[1].split("```")[1]


@pytest.mark.parametrize("kind", ["blank lines", "one line", "one record"])
def test_a_file_that_unpacks_without_end_is_refused(folder, command, kind):
    record = (folder / "torch-2.16.0.jsonl").read_bytes().splitlines(keepends=True)[-1]
    unit = {"blank lines": b"\n", "one line": b"[0,", "one record": record}[kind]
    # Streams may follow each other, so this unpacks to 4 GiB.
    stream = lzma.compress(unit * ((8 << 20) // len(unit)), preset=1)
    (folder / "more.jsonl.xz").write_bytes(stream * 512)
    status, said = command("report", folder)
    assert (status, "more.jsonl.xz" in said) == (2, True)


@pytest.mark.parametrize("name", ["more.jsonl", LOCK])
def test_a_pipe_in_place_of_a_file_is_not_waited_for(folder, command, name):
    (folder / name).unlink(missing_ok=True)
    os.mkfifo(folder / name)
    assert command("reproduce", folder, "--dry-run")[0] == 2


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, command, monkeypatch):
    monkeypatch.delenv("NARROWBENCH_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path(sys.executable, "cache")))
    status, said = command(*RUN, "--out", tmp_path / "out")
    assert (status, "set NARROWBENCH_CACHE" in said) == (1, True)
