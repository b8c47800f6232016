"""A picture of one traced call of each tensor-parallel row, beside the unfused form."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from slantile.bench.case import Result
from slantile.bench.report import SuiteReport

_COLORS = {
    "multiply": "#0b6bcb",
    "add": "#15803d",
    "copy": "#86c99b",
    "wait": "#a9b1ba",
    "transfer": "#e8833a",
}
_LANES = ("fused: core", "fused: link", "unfused: core", "unfused: link")
_HEIGHTS = (0.0, 0.8, 2.0, 2.8)


def _draw_row(axes: Axes, result: Result) -> None:
    def bar(lane: int, activity: str, begin: float, end: float) -> None:
        span = [(begin * 1e3, (end - begin) * 1e3)]
        heights = _HEIGHTS[lane] - 0.35, 0.7
        edge = 0.6 if activity in ("multiply", "transfer") else 0  # other bars are too thin
        axes.broken_barh(span, heights, facecolor=_COLORS[activity], edgecolor="white", lw=edge)

    link_free = 0.0
    for activity, begin, end in result.trace:
        if activity == "transfer":  # a transfer starts only when the previous one has ended
            bar(1, activity, max(begin, link_free), end)
            link_free = end
        else:
            bar(0, activity, begin, end)

    unfused = result.timings[1].seconds
    alone = min(result.ceilings[0].demand / result.ceilings[0].rate / 1e9, unfused)
    gathers_first = result.label.startswith("all-gather")
    product, link = (unfused - alone, 0) if gathers_first else (0, alone)
    bar(2, "multiply", product, product + alone)
    bar(2, "wait", link, link + unfused - alone)
    bar(3, "transfer", link, link + unfused - alone)

    facts = result.facts
    hidden = f", {facts['hidden']:.0%} of the communication hidden" if "hidden" in facts else ""
    axes.set_title(
        f"{result.label}, {facts['ranks']} ranks over {facts['transport']}: "
        f"{result.subject.seconds * 1e3:.4g} ms against {unfused * 1e3:.4g} ms{hidden}",
        fontsize=9,
        loc="left",
        parse_math=False,
    )
    axes.set_yticks(_HEIGHTS, _LANES)
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel("ms", fontsize=8, loc="right")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(path: Path, suites: list[SuiteReport], title: str) -> None:
    results = [result for result in suites[0].results if result.trace]
    if not results:
        raise ValueError("--plot draws the operators' rows, and none of them was chosen")
    figure = Figure(figsize=(9, 1.75 * len(results) + 1), layout="constrained")
    for index, result in enumerate(results):
        _draw_row(figure.add_subplot(len(results), 1, index + 1), result)
    figure.suptitle(title.partition("\n")[0], fontsize=10, parse_math=False)
    figure.legend(
        handles=[Patch(color=color, label=name) for name, color in _COLORS.items()],
        title="Fused: one traced call on rank 0. Unfused, and the figures: medians.",
        title_fontsize=8,
        loc="outside lower center",
        ncols=len(_COLORS),
        fontsize=8,
        frameon=False,
    )
    figure.savefig(path, dpi=120)
