"""A picture of the results: one small bar chart for each row, since their rates differ widely."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from slantile.bench.case import BEST_PEER, Result
from slantile.bench.report import SuiteReport, format_rate

_SUBJECT, _PEER, _CEILING = "#0b6bcb", "#a9b1ba", "#c2410c"
_LEGEND = (
    "Longer is faster. Dashed: the nearest ceiling. *: timed once. "
    "via f32: includes converting to float32."
)


def _draw_row(axes: Axes, suite: str, result: Result, slots: int) -> None:
    timings, ratios = result.timings, result.ratios
    rates = [each.rate for each in timings]
    names = [each.name + ("*" if each.note else "") for each in timings]
    bars = axes.barh(names, rates, color=[_SUBJECT] + [_PEER] * (len(timings) - 1), height=0.7)
    labels = [format_rate(each.rate) + ("" if each.right else " (inexact)") for each in timings]
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.bar_label(bars, labels, padding=3, fontsize=8, bbox=backing)
    notes = [f"{ratios[BEST_PEER]:.2f}x the best peer"] if BEST_PEER in ratios else []
    if limit := result.nearest_ceiling:
        rates.append(result.subject.rate / ratios[limit])
        axes.axvline(rates[-1], color=_CEILING, linestyle="--", linewidth=1)
        notes.append(f"{ratios[limit]:.0%} of the {limit}")
    if result.failures:
        notes = ["FAILED"]
    axes.set_title(f"{suite} {result.label}\n{', '.join(notes)}", fontsize=9, loc="left")
    axes.set(xlim=(0, max(rates) * 1.18), ylim=(slots - 0.5, -0.5))
    axes.set_xlabel(result.unit, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(path: Path, suites: list[SuiteReport], title: str) -> None:
    rows = [(suite.name, result) for suite in suites for result in suite.results]
    across = min(len(rows), 3 if len(rows) <= 12 else 5)
    down = math.ceil(len(rows) / across)
    slots = max(len(result.timings) for _, result in rows)
    size = max(4.4 * across, 6.5), (1.1 + 0.22 * slots) * down + 0.8
    figure = Figure(figsize=size, layout="constrained")
    for index, (suite, result) in enumerate(rows):
        _draw_row(figure.add_subplot(down, across, index + 1), suite, result, slots)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.supxlabel(_LEGEND, fontsize=8)
    figure.savefig(path, dpi=120)
