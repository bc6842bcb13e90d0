"""A worker writes to its cache alone. Each of these changes its process for good."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

WRITES = """
import os, sys
from pathlib import Path
from narrowbench.harness.worker.contract.read_only import forbid_writes

site, cache = map(Path, sys.argv[1:])
(cache / "link").symlink_to(site)
forbid_writes([str(site)])
attempts = {
    "file": lambda: (site / "a").write_text(""),
    "folder": lambda: (site / "b/c").mkdir(parents=True),
    "symlink": lambda: (site / "d").symlink_to(cache),
    "through-link": lambda: (cache / "link/e").touch(),
    "read": lambda: (site / "module.py").read_text(),
    "bytecode": lambda: (site / "__pycache__").mkdir(),
    "cache": lambda: (cache / "f").symlink_to(site / "module.py"),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except OSError:
        print(name)
"""
HOME = """
import sys
from pathlib import Path
from narrowbench.harness.worker import toolchain

toolchain.configure(Path(sys.argv[1]))
(Path.home() / ".vendor").mkdir()
print(Path.home())
"""
NAMELESS = """
import getpass, os, sys
from pathlib import Path
from narrowbench.harness.worker import toolchain

os.getuid = lambda: 1234567890
toolchain.configure(Path(sys.argv[1]))
print(getpass.getuser())
"""


def printed_by(program, *arguments, **variables):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True).split()


def test_the_contract_check_refuses_writes_to_installed_packages(tmp_path):
    site, cache = tmp_path / "site", tmp_path / "cache"
    site.mkdir()
    cache.mkdir()
    (site / "module.py").touch()
    assert printed_by(WRITES, site, cache) == ["file", "folder", "symlink", "through-link"]
    assert {entry.name for entry in site.iterdir()} == {"module.py", "__pycache__"}


@pytest.mark.parametrize(("given", "used"), [("missing", "cache/home"), (".", ".")])
def test_a_worker_with_no_home_gets_one_in_its_cache(tmp_path, given, used):
    printed = printed_by(HOME, tmp_path / "cache", HOME=str(tmp_path / given))
    assert printed == [str(tmp_path / used)]


def test_a_worker_with_no_passwd_entry_gets_a_name(tmp_path):
    unset = dict.fromkeys(["LOGNAME", "USER", "LNAME", "USERNAME"], "")
    assert printed_by(NAMELESS, tmp_path, **unset) == ["narrowbench"]
