"""The report's charts, as SVG."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from stream_engine.bench.plan import BASELINE
from stream_engine.bench.scores import Results, mean_by
from stream_engine.bench.tables import verdict

INK, GREY, RULE = "#1c2430", "#7b8594", "#d9dde3"
COLOURS = {"worse": "#c9372c", "better": "#1f6fc5", "": GREY}
_MOST_MARKED_SHIFTS, _MOST_NAMED_SHIFTS = 150, 45
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": RULE,
    "axes.labelcolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
}


@contextmanager
def _figure(height: float, into: io.StringIO) -> Iterator[Figure]:
    with matplotlib.style.context(_STYLE, after_reset=True):
        yield (figure := Figure((11, height)))
        figure.savefig(
            into,
            format="svg",
            bbox_inches="tight",
            transparent=True,
            metadata={"Date": None, "Creator": None, "Format": None, "Type": None},
        )


def _element(svg: io.StringIO) -> str:
    text = svg.getvalue()
    return text[text.index("<svg") :]


def error_over_time(results: Results, stream: str) -> str:
    """One strip per method, filled where it parts from the frozen model."""
    order = next(each.order for each in results.plan.streams if each.name == stream)
    starts = [0, *(np.flatnonzero(order.domain[1:] != order.domain[:-1]) + 1)]
    marked = len(starts) <= min(_MOST_MARKED_SHIFTS, max(1, len(order) // 8))  # a mixed stream has no shifts
    curves = {m: mean_by(results.of(stream, m), "errors_over_time", "frame") for m in results.ranked(stream)}
    frozen, methods = curves.get(BASELINE, {}), [m for m in curves if m != BASELINE] or [BASELINE]
    with _figure(0.4 + 0.72 * len(methods), svg := io.StringIO()) as figure:
        strips = figure.subplots(len(methods), squeeze=False, sharex=True, gridspec_kw={"hspace": 0.22})[:, 0]
        for axes, method in zip(strips, methods, strict=True):
            frames = sorted(curves[method])
            own = np.array([curves[method][frame] for frame in frames])
            base = np.array([frozen.get(frame, np.nan) for frame in frames])
            edges = [*frames, len(order)]
            for side, reach in (("worse", np.fmax(own, base)), ("better", np.fmin(own, base))):
                axes.stairs(
                    reach,
                    edges,
                    baseline=np.nan_to_num(base),
                    fill=True,
                    color=COLOURS[side],
                    alpha=0.4,
                    lw=0,
                )
            axes.stairs(base, edges, baseline=None, color=GREY, lw=0.7)
            axes.stairs(own, edges, baseline=None, color=INK, lw=1)
            if marked:
                axes.vlines(starts[1:], 0, 100, color=RULE, lw=0.8, zorder=0)
            axes.set(xlim=(0, len(order)), ylim=(0, 100), yticks=[0, 50, 100])
            axes.tick_params(length=0, labelsize=7.5)
            axes.text(-0.04, 0.5, method, transform=axes.transAxes, ha="right", va="center", fontsize=10)
        strips[-1].set_xlabel("frame")
        strips[-1].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        if marked and len(starts) <= _MOST_NAMED_SHIFTS:
            tilt = 35 if len(starts) > 6 else 0
            for start in starts:
                strips[0].text(
                    start, 106, f" {order.domain[start]}", color=GREY, fontsize=8, rotation=tilt, va="bottom"
                )
    return _element(svg)


def error_against_cost(results: Results) -> str:
    points = {
        method: (cost, error)
        for method in results.methods
        if (cost := results.overall(method, "cost_f"))
        and (error := results.overall(method, "error")) is not None
    }
    with _figure(4.2, svg := io.StringIO()) as figure:
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="cost in F, logarithmic", ylabel="mean error, %")
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 3, 5)),
            major_formatter=FuncFormatter(lambda value, _: f"{value:g}"),
            minor_formatter=NullFormatter(),
        )
        costs = [1, *(cost for cost, _ in points.values())]
        axes.set_xlim(min(costs) / 1.6, max(costs) * 2)
        axes.margins(y=0.12)
        base = points[BASELINE][1] if BASELINE in points else None
        for cost, error in points.values():
            axes.scatter(
                cost, error, s=46, color=COLOURS[verdict(None if base is None else error - base)], zorder=3
            )
        if base is not None:
            axes.set_ylim(low_and_high := axes.get_ylim())
            axes.axhspan(base, low_and_high[1], color=COLOURS["worse"], alpha=0.05, lw=0)
            axes.axhline(base, color=GREY, lw=0.8, ls="--")
            axes.text(
                0.995,
                0.98,
                "worse than frozen",
                transform=axes.transAxes,
                ha="right",
                va="top",
                color=COLOURS["worse"],
            )
        _label_apart(axes, points)
    return _element(svg)


def _label_apart(axes: Axes, points: dict[str, tuple[float, float]]) -> None:
    """Put each name at the first place around its point that covers no point and no earlier name."""
    axes.autoscale_view()
    taken = [Bbox([xy - 5, xy + 5]) for xy in map(axes.transData.transform, points.values())]
    places = [(side * 7, rise) for rise in (0, 9, -9, 18, -18, 27, -27) for side in (1, -1)]
    for name, point in points.items():
        label = axes.annotate(name, point, places[0], textcoords="offset points", va="center", fontsize=9.5)
        for place in places[2 * (name == BASELINE) :]:  # the baseline's name stays off its line
            label.set(position=place, horizontalalignment="left" if place[0] > 0 else "right")
            if not label.get_window_extent().count_overlaps(taken):
                break
        taken.append(label.get_window_extent())
