"""Read a lock's text strictly. An installer gets only what this module parsed."""

import re
from dataclasses import dataclass, field

from narrowbench.matrix.base.errors import UsageError

BUILT_WITH = "# Built with: "
# Anything else could make an installer fetch from elsewhere, or skip a hash.
_HASH = r" +--hash=sha256:(?P<hash>[0-9a-f]{64})"
_WORD = r"""(?!-)[\w.'"()<>=!*~-]+"""  # Of a marker. pip takes a word with a dash for an option.
_PIN = re.compile(
    r"(?P<name>[A-Za-z0-9][\w.-]*)==(?P<version>\d[\w.+!]*)"
    rf"(?: ; (?P<marker>{_WORD}(?: {_WORD})*))?(?:{_HASH})?(?: \\)?",
    re.ASCII,
)
_HASH_LINE = re.compile(rf"{_HASH}(?: \\)?")
_SETTING = re.compile(r"([A-Za-z_]\w*)=([\w.+-]+)", re.ASCII)
_REMARK = re.compile(r" *(#[ -~]*)?")


@dataclass(frozen=True)
class LockedPackage:
    name: str
    version: str
    marker: str | None
    hashes: list[str]

    @property
    def text(self) -> str:
        first = f"{self.name}=={self.version}" + f" ; {self.marker}" * bool(self.marker)
        return " \\\n".join([first, *(f"    --hash=sha256:{own}" for own in self.hashes)]) + "\n"


@dataclass
class ParsedLock:
    wheels: list[LockedPackage] = field(default_factory=list)
    # Built from source after the wheels are installed, with these variables.
    sources: list[LockedPackage] = field(default_factory=list)
    variables: dict[str, str] | None = None


def parse_lock(text: str, place: object) -> ParsedLock:
    """Parse a lock.

    Raise for any line that is not a pin, a hash, a plain comment or the build's variables.
    """
    parsed = ParsedLock()
    pins = parsed.wheels
    # Not splitlines: it also ends a line at a form feed, which an editor may not show.
    for number, line in enumerate(text.split("\n"), start=1):
        if pins and (found := _HASH_LINE.fullmatch(line)):
            pins[-1].hashes.append(found["hash"])
        elif found := _PIN.fullmatch(line):
            hashes = [found["hash"]] if found["hash"] else []
            pins.append(LockedPackage(found["name"], found["version"], found["marker"], hashes))
        elif f"{line} ".startswith(BUILT_WITH):
            settings = [*map(_SETTING.fullmatch, filter(None, line[len(BUILT_WITH) :].split(" ")))]
            if parsed.variables is not None or not all(settings):
                raise UsageError(f"{place}, line {number} does not give one build's variables")
            parsed.variables, pins = {own[1]: own[2] for own in settings if own}, parsed.sources
        elif not _REMARK.fullmatch(line):
            raise UsageError(f"{place}, line {number} is neither a pin nor a hash")
    return parsed


def build_line(variables: dict[str, str]) -> str:
    """Give the comment from which the image recipe reads the build's variables."""
    return f"{BUILT_WITH}{' '.join(f'{name}={value}' for name, value in variables.items())}\n"
