"""What servers give as their users grow: tokens a second against the wait for each token."""

from typing import Any

from matplotlib.figure import Figure

from narrowbench.reports.analysis.advice.findings import ADVISED, DEFAULT, LOSSY, EngineAdvice
from narrowbench.reports.plots.axes import legend
from narrowbench.reports.plots.styles import style_of

_LINES = {DEFAULT: ":", ADVISED: "-", LOSSY: "--"}


def servers(figure: Figure, engines: list[EngineAdvice]) -> None:
    axes = figure.add_subplot()
    looks: dict[str, dict[str, Any]] = {}
    for engine in engines:
        style = style_of(f"{engine.env.partition('-')[0]}/default")
        for launch in (x for x in engine.launches if x.served and x.purpose in _LINES):
            look = looks[f"{engine.env}, {launch.purpose}"] = {"color": style.colour, "marker": "o"}
            look["linestyle"] = _LINES[launch.purpose]
            points = [(item.token_ms, item.tokens_per_second) for item in launch.served]
            axes.plot(*zip(*points, strict=True), **look)
            for item, point in zip(launch.served, points, strict=True):
                axes.annotate(
                    str(item.users), point, (-4, 5), textcoords="offset points", ha="right"
                )
    axes.set(xlabel="Each token (ms)", ylabel="Tokens a second", xlim=(0, None), ylim=(0, None))
    axes.set_title("Each point has its number of users. Higher and further left is better.")
    legend(figure, looks)
