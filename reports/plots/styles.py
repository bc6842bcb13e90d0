"""One colour and one marker for each implementation, throughout a report."""

from dataclasses import dataclass

import pandas as pd

# Okabe and Ito's colours, then others that stay apart for colour-blind readers. Each is kept to a
# middle lightness, which shows on white and on near black. The marker says the same again.
COLOURS = [
    *("#0b7fc4", "#d55e00", "#009e73", "#cc79a7", "#c98a00", "#45a5db"),
    *("#8a63d2", "#8f9424", "#d6336c", "#2aa8a8", "#a5703a"),
]
_MARKERS = "osD^vPX<>ph*"
INK = "#767d85"


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str


YARDSTICK = Style(INK, "x")


def styles_of(frame: pd.DataFrame) -> dict[str, Style]:
    """The two lists differ in length, so a colour that comes again has another marker."""
    impls = frame["impl"][frame["time_us"].notna() & (frame["role"] == "contender")]
    return {
        impl: Style(COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)])
        for index, impl in enumerate(dict.fromkeys(impls))
    }
