"""The plots of a GEMM. Each says whether it left something out."""

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reports.plots.axes import Series, ceiling_rate, log_scale, point_look, value_range
from reports.plots.styles import INK

_MOST_WEIGHTS, _MOST_POINTS = 12, 400


def tflops(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    weights = list(dict.fromkeys((row["n"], row["k"]) for item in series for row in item.rows))
    shown = weights[:_MOST_WEIGHTS]
    across = 2 if len(shown) == 4 else min(3, len(shown))
    down, (fewest, most) = math.ceil(len(shown) / across), value_range(series, "m")
    figure.set_figheight(0.9 + 3.1 * down)
    for index, weight in enumerate(shown):
        axes = figure.add_subplot(down, across, index + 1)
        _against_m(axes, series, weight, 14 // across + 2)
        # A straight scale shows the gaps between rivals best, but flattens small M to nothing.
        if most / fewest > 100:
            log_scale(axes, "y", *value_range(series, "tflops"))
        else:
            axes.set_ylim(0, 1.05 * value_range(series, "tflops")[1])
        axes.set(title="N = {}, K = {}".format(*weight), ylabel="TFLOPS" * (index % across == 0))
        axes.set_xlabel("M" * (index + across >= len(shown)))
    return len(weights) > len(shown)


def _against_m(axes: Axes, series: list[Series], weight: tuple[int, int], labels: int) -> None:
    lines = [
        sorted((r["m"], r["tflops"] or math.nan) for r in item.rows if (r["n"], r["k"]) == weight)
        for item in series
    ]
    ms = sorted({m for points in lines for m, _ in points})
    # A few values of M stand evenly, however far apart they are.
    place = {m: index if len(ms) <= labels else m for index, m in enumerate(ms)}
    for item, points in zip(series, lines, strict=True):
        points = points[:: 1 + len(points) // _MOST_POINTS]
        axes.plot([place[m] for m, _ in points], [rate for _, rate in points], **item.look)
    if len(ms) > labels:
        log_scale(axes, "x", ms[0], ms[-1])
        ms = _spaced(ms, labels)
    axes.set_xticks([place[m] for m in ms], list(map(str, ms)))


def _spaced(values: list[int], most: int) -> list[int]:
    """Keep those whose labels do not touch on a logarithmic axis."""
    step, kept = (values[-1] / values[0]) ** (1 / (most + 1)), [values[-1]]
    for value in values[-2::-1]:
        kept += [value] if value * step <= kept[-1] else []
    return kept


def roofline(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    axes, xs = figure.add_subplot(), []
    figure.set_figheight(5)
    for item in series:
        rows = [row for row in item.rows if row["tflops"] and row["gb_s"]]
        rows = rows[:: 1 + len(rows) // _MOST_POINTS]
        intensities = [1000 * row["tflops"] / row["gb_s"] for row in rows]
        axes.plot(intensities, [row["tflops"] for row in rows], alpha=0.85, **point_look(item))
        xs += intensities
    (bottom, top), left, right = (
        value_range(series, "tflops"),
        min(xs, default=1),
        max(xs, default=1),
    )
    copy = ceiling_rate(ceilings, "copy", "gb_s")
    for name, op in (("BF16", "bf16-gemm"), ("FP8", "fp8-unscaled-gemm"), ("FP4", "nvfp4-gemm")):
        if copy and (peak := ceiling_rate(ceilings, op, "tflops")):
            ridge = 1000 * peak / copy
            top, right, start = max(top, peak * 1.3), max(right, 3 * ridge), min(left, ridge) / 2
            axes.plot(
                [start, ridge, right * 100],
                [start * copy / 1000, peak, peak],
                color=INK,
                linewidth=1,
            )
            label = f"{name} matmul, {peak:.4g} TFLOPS"
            axes.annotate(label, (ridge, peak), (-14, 2), textcoords="offset points", ha="right")
    log_scale(axes, "x", left, right)
    log_scale(axes, "y", bottom, top)
    slope = f". The slope is the copy rate, {copy:.4g} GB/s." if copy else ""
    axes.set(xlabel=f"FLOP per byte{slope}", ylabel="TFLOPS")
    return any(len(item.rows) >= _MOST_POINTS for item in series)
