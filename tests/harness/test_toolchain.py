"""Which programs the vendors' JIT compilers find."""

import os
import shutil
from unittest import mock

import pytest

from narrowbench.harness.worker import toolchain
from tests.support import script


@pytest.mark.parametrize(
    ("variables", "used"), [({}, "wheel"), ({"IN_NIX_SHELL": "impure"}, "nix")]
)
def test_the_wheels_ninja_is_used_except_in_nixs_shell(tmp_path, monkeypatch, variables, used):
    for name in ("wheel", "nix"):
        (tmp_path / name).mkdir()
        script(tmp_path / name / "ninja", "true")
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: str(tmp_path / "wheel"))
    variables = variables | {"PATH": str(tmp_path / "nix"), "HOME": str(tmp_path)}
    with mock.patch.dict(os.environ, variables, clear=True):
        toolchain.configure(tmp_path / "cache")
        assert shutil.which("ninja") == str(tmp_path / used / "ninja")
