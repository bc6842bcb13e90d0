"""What this interpreter has installed. Standard library only."""

import hashlib
import platform
import re
import sys
from importlib import metadata


def _distributions() -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    # Importing setuptools puts its own copies of some packages on the path.
    folders = [folder for folder in sys.path if not folder.endswith("_vendor")]
    for distribution in metadata.distributions(path=folders):
        if name := distribution.metadata["Name"]:
            # The first on the path is the one that an import gets.
            found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), distribution)
    return dict(sorted(found.items()))


def packages() -> dict[str, str]:
    return {name: distribution.version for name, distribution in _distributions().items()}


def markers() -> dict[str, str]:
    """Give the values that decide which lines of a lock apply here."""
    return {
        "implementation_name": sys.implementation.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "python_full_version": platform.python_version(),
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "sys_platform": sys.platform,
    }


def fingerprint() -> str:
    """Hash what is installed.

    The hash changes when any package is reinstalled with other files, even at the same version.
    """
    hasher = hashlib.sha256(sys.version.encode())
    for name, distribution in _distributions().items():
        hasher.update(f"{name} {distribution.version} {distribution.read_text('RECORD')}".encode())
    return hasher.hexdigest()
