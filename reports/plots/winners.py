"""Which kernel is fastest: a map over the first axis and the rest of the shape."""

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from narrowbench.reports.analysis.findings import Place
from narrowbench.reports.plots.axes import short
from narrowbench.reports.plots.points import Winner
from narrowbench.reports.plots.styles import INK, style_of
from narrowbench.reports.tables import figures

_MOST_COLUMNS, _MOST_ROWS = 9, 16
# Dark ink on a pale tile reads the same on any theme.
_TILE, _TEXT = "#ffffff", "#1f2328"


def winners(figure: Figure, rows: dict[str, dict[Place, Winner]], axis: str) -> None:
    every = sorted(
        {size for row in rows.values() for size in row}, key=lambda s: (len(str(s)), str(s))
    )
    count = min(len(every), _MOST_COLUMNS)
    sizes = [every[index * (len(every) - 1) // max(1, count - 1)] for index in range(count)]
    labels = [label for label, row in rows.items() if row.keys() & sizes][:_MOST_ROWS]
    axes, shown = figure.add_subplot(), []
    figure.set_size_inches(min(9.5, 5.5 + 1.1 * count), 1.3 + 0.56 * len(labels))
    for y, label in enumerate(labels):
        for x, size in enumerate(sizes):
            if not (winner := rows[label].get(size)):
                continue
            shown.append(winner)
            colour, place = style_of(winner.impl).colour, ((x - 0.48, y - 0.46), 0.96, 0.92)
            tile = Rectangle(*place, facecolor=_TILE, edgecolor=colour, linewidth=1.2)
            tint = Rectangle(*place, facecolor=colour, alpha=0.15 if winner.is_tied else 0.45)
            text = _text(winner, 110 // count)
            style = {"color": _TEXT, "fontsize": 7.5 if count > 5 else 9}
            words = axes.text(x, y, text, style, ha="center", va="center")
            for artist in (axes.add_artist(tile), axes.add_artist(tint), words):
                artist.set_in_layout(False)
    axes.set_xticks(range(count), list(map(str, sizes)))
    axes.set_yticks(range(len(labels)), [short(label, 40) for label in labels], fontsize=9)
    axes.set(xlim=(-0.5, count - 0.5), ylim=(len(labels) - 0.5, -0.5), xlabel=axis)
    axes.tick_params(length=0)
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)
    notes = ["The figure is the lead over the runner-up."]
    notes += [f"* {name} is faster still." for name in {item.loses_to for item in shown} if name]
    if len(shown) < (total := sum(map(len, rows.values()))):
        notes.append(f"{len(shown)} of {total} shapes.")
    figure.supxlabel(" ".join(notes), fontsize=9, color=INK)


def _text(winner: Winner, room: int) -> str:
    """Write the label of one cell of the map.

    Where the cell is narrow, the library has a line of its own.
    """
    name = winner.name if len(winner.name) <= room else winner.impl
    pieces = [name] if len(name) <= room else name.split("/", 1)
    lead = "tied" if winner.is_tied else figures.ratio(winner.lead) if winner.lead else "no rival"
    lead = "under 1.01x" if lead == "1.00x" else lead
    return "\n".join(
        [*(short(piece, room) for piece in pieces), lead + " *" * bool(winner.loses_to)]
    )
