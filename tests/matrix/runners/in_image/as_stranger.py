"""Runs in a container, as a user that the image does not know."""

import getpass
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

print("user:", getpass.getuser(), "cache:", cache_dir())
(Path.home() / "written").touch()
devices = Path("/sys/class/net").glob("*/operstate")
print("interfaces:", [file.parent.name for file in devices if file.read_text() != "down\n"])
