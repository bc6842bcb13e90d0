"""Text for messages. What comes from a kernel or a library is made safe to store and to print."""

import traceback
import unicodedata
from collections.abc import Container, Iterable

_MOST_CHARACTERS = 100_000


def harmless(text: str) -> str:
    """Spell out whatever a terminal would act on, or UTF-8 cannot hold. Lines and tabs stay."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if _is_active(character) else character
        for character in text.replace("\r\n", "\n")
    )


def _is_active(character: str) -> bool:
    return character not in "\n\t" and unicodedata.category(character) in ("Cc", "Cf", "Cs")


def message_of(error: BaseException) -> str:
    """Give an exception's message, safe to print, even if its own `__str__` fails."""
    text = str(traceback.TracebackException(type(error), error, None))
    return harmless(without_middle(text, _MOST_CHARACTERS))


def error_text(error: BaseException) -> str:
    return f"{harmless(type(error).__name__)}: {message_of(error)}"


def without_middle(text: str, limit: int) -> str:
    """Cut the middle out of a long text.

    A compiler's message runs to pages, with the cause at either end.
    """
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} [...] {text[-half:]}"


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or one + 's'}"


def slow_lines(left_out: Iterable[str], suites: Container[str] | None = None) -> list[str]:
    """Give a line for each of these suites that lacks backends, from a run's `slow_left_out`."""
    by_suite: dict[str, list[str]] = {}
    for suite, _, impl in sorted({entry.rpartition(" ") for entry in left_out}):
        by_suite.setdefault(suite or "moe", []).append(impl)  # Earlier results name no suite.
    return [
        f"Left out of {suite} as slow to compile, which --slow adds: {', '.join(impls)}."
        for suite, impls in by_suite.items()
        if suites is None or suite in suites
    ]
