"""Text from a kernel or a library, made safe to store and to print."""

import traceback
import unicodedata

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
    """This survives an exception whose own `__str__` fails."""
    text, half = str(traceback.TracebackException(type(error), error, None)), _MOST_CHARACTERS // 2
    return harmless(text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}")


def reason_of(error: BaseException) -> str:
    return f"{harmless(type(error).__name__)}: {message_of(error)}"
