"""The order of a vendor's versions."""

import re
from typing import Any

from packaging.version import InvalidVersion, Version


def version_key(env: str, vendor: str) -> tuple[Any, ...]:
    """Give a key that sorts a vendor's environments by version.

    An own build follows its pin. A user may name a version anything, and those come last.
    """
    version, _, label = env.removeprefix(f"{vendor}-").partition("+")
    try:
        return 0, Version(version), _natural(version), _natural(label)
    except InvalidVersion:
        return 1, _natural(version), _natural(label)


def _natural(text: str) -> list[tuple[int, str]]:
    return [(len(part) * part.isdigit(), part) for part in re.findall(r"\d+|\D+", text)]
