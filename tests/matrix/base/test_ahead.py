import importlib.util
import subprocess
import sys

from narrowbench.matrix.base.background_imports import importing
from narrowbench.matrix.cli import run
from tests.support import ROOT, wait_until


def test_a_module_is_imported_meanwhile_and_a_fault_is_left_for_later(tmp_path, monkeypatch):
    (tmp_path / "wanted_later.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with importing("absent_module", "wanted_later"):
        wait_until(lambda: "wanted_later" in sys.modules, 10)
    assert sys.modules.pop("wanted_later").__file__ == str(tmp_path / "wanted_later.py")


def test_what_a_run_imports_ahead_exists():
    assert all(map(importlib.util.find_spec, run._FOR_THE_REPORT))


def test_a_worker_can_start_before_the_slow_libraries_are_imported():
    program = "import sys, narrowbench.matrix.cli, narrowbench.matrix.execution.execute\n"
    program += "print({'docker', 'matplotlib', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"set()\n"
