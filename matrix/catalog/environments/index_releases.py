"""Which releases of a package the index has.

uv is asked, so that the answers come from the index that a lock would use, however it is set.
"""

import os
import re
import subprocess

from packaging.version import Version

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.package_index import CERTIFICATE_VARIABLE, URL_VARIABLE, package_index
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.uv_program import uv_program

_OPTIONS = "--no-deps --universal --python-version 3.11 --only-binary :all: --no-header --refresh"


def newest(package: str) -> Version:
    """Find a package's newest release.

    Pre-releases, yanked files and releases with no wheel do not count.
    """
    found, said = _ask(package, "--prerelease=disallow")
    if not found:
        raise SetupError(f"the package index offers no release of {package}. {_help(said)}")
    return max(found)


def spelling(package: str, version: Version) -> Version | None:
    """Give a version as the index writes it, if it has it: 0.17 is 0.17.0."""
    return max(_ask(f"{package}=={version}")[0], default=None)


def nearest(package: str, version: Version) -> list[Version]:
    """Find the releases just below and just above a version."""
    below, _ = _ask(f"{package}<{version}", "--prerelease=disallow")
    above, _ = _ask(f"{package}>{version}", "--prerelease=disallow", "--resolution=lowest")
    return [*sorted(below)[-1:], *sorted(above)[:1]] or [newest(package)]


def _ask(requirement: str, *options: str) -> tuple[list[Version], str]:
    """Give what fits, which is one release for each Python at most, and what uv said."""
    answer = subprocess.run(
        [uv_program(), "pip", "compile", "-q", *_OPTIONS.split(), *options, "-"],
        input=requirement,
        capture_output=True,
        errors="replace",
        env=os.environ | package_index().variables() | {"NO_COLOR": "1"},
        check=False,
    )
    if answer.returncode and "No solution found" not in answer.stderr:
        raise SetupError(f"the package index cannot be reached. {_help(answer.stderr)}")
    versions = re.findall(r"^\S+==(\S+)", answer.stdout, re.MULTILINE)
    return list(map(Version, versions)), answer.stderr


def _help(said: str) -> str:
    check = f"Check the network, and {URL_VARIABLE} and {CERTIFICATE_VARIABLE} if you set them."
    return f"{check} uv said:\n{scrub(said).strip()}"
