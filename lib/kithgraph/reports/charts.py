"""The charts of every report, in one style."""

import io
from collections.abc import Callable, Collection, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from numpy.typing import ArrayLike, NDArray

from kithgraph.ranking.exposure import ExposureHistogram
from kithgraph.reports.page import Chart

BLUE, GREY, ORANGE, GREEN = "#1f63b5", "#a3adba", "#d9700d", "#2a8c5a"
_MIN_DATE_TICK_GAP = 0.24
"""As a fraction of the range of dates: the width of a label."""

_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={[BLUE, ORANGE, GREEN, '#8450b0', '#55606e', GREY]})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # The browser draws the text, so any script can be shown.
    "svg.hashsalt": "kithgraph",
    "text.parse_math": False,  # Dollar signs in input text are literal.
}


def render_chart(draw: Callable[[Axes], object], caption: str, height: float = 3.0) -> Chart:
    """Call `draw` on empty axes, and return the figure as an SVG chart."""
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.2, height), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        for axis in axes.xaxis, axes.yaxis:
            if axis.get_scale() == "log":  # The default labels use mathtext, which is disabled.
                axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
                axis.set_minor_formatter(NullFormatter())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Chart(svg.getvalue(), caption)


def plot_ranked_bars(
    values: Mapping[str, tuple[float, float]],
    highlighted: Collection[str],
    label: str,
    caption: str,
) -> Chart:
    """Plot each name's (value, standard error), highest first, with `highlighted` in colour."""
    names = sorted(values, key=lambda name: values[name][0])
    means, errors = np.array([values[name] for name in names]).T

    def draw_bars(axes: Axes) -> None:
        colors = [BLUE if name in highlighted else GREY for name in names]
        bars = axes.barh(names, means, xerr=errors, color=colors, capsize=2)
        axes.bar_label(bars, fmt="{:.3g}", padding=3, fontsize=8)
        axes.set_xlabel(label)
        axes.margins(x=0.14, y=0.02)

    return render_chart(draw_bars, caption, height=0.8 + 0.26 * len(names))


def plot_lines(
    series: Mapping[str, tuple[ArrayLike, ArrayLike]], caption: str, **axes_settings: str
) -> Chart:
    """Plot one line per (x, y) in `series`. `axes_settings` go to `Axes.set`, as `yscale="log"`."""

    def draw_lines(axes: Axes) -> None:
        for name, (x, y) in series.items():
            axes.plot(x, y, label=name, marker="o" if np.size(x) <= 12 else "", markersize=4)
        axes.set(**axes_settings)
        if len(series) > 1:
            axes.legend()

    return render_chart(draw_lines, caption)


def plot_rates(
    x: NDArray[Any],
    rates: NDArray[Any],
    bounds: tuple[NDArray[Any], NDArray[Any]],
    axis_labels: tuple[str, str],
    caption: str,
    predicted: ArrayLike | None = None,
) -> Chart:
    """Plot `rates` from zero, with error bars between `bounds`. `x` has dates, ranks or rates."""

    def draw_rates(axes: Axes) -> None:
        errors = np.abs(np.array(bounds) - rates)
        axes.errorbar(x, rates, errors, marker="o", markersize=4, capsize=2, label="observed")
        if predicted is not None:
            axes.plot(x, predicted, linestyle="--", marker="x", label="predicted")
            axes.legend()
        axes.set(xlabel=axis_labels[0], ylabel=axis_labels[1], ylim=(0, 1.05 * axes.dataLim.y1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if x.dtype.kind == "M":
            margin = max(np.timedelta64(1, "D"), (x[-1] - x[0]) / 10)
            axes.set_xlim(x[0] - margin, x[-1] + margin)
            ticks = _select_date_ticks(x)
            axes.set_xticks(ticks, np.datetime_as_string(ticks, "D"), fontsize=9)
        elif axis_labels[0] == "rank":
            axes.set_xlim(x[0] - 0.5, x[-1] + 0.5)
            axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
        else:
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(PercentFormatter(1))

    return render_chart(draw_rates, caption)


def _select_date_ticks(dates: NDArray[Any]) -> NDArray[Any]:
    """Return those of the ascending `dates` whose labels do not overlap."""
    ticks = [dates[0]]
    for date in dates[1:]:
        if date - ticks[-1] > (dates[-1] - dates[0]) * _MIN_DATE_TICK_GAP:
            ticks.append(date)
    return np.array(ticks)


def plot_exposure(exposure: ExposureHistogram, item_noun: str) -> Chart:
    """Plot the fraction of all suggestions that the most suggested items have."""

    def draw_curve(axes: Axes) -> None:
        axes.plot(*exposure.compute_concentration_curve(), label="observed", clip_on=False)
        axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", label="if all were equal")
        axes.set(xlabel=f"{item_noun}, most suggested first", ylabel="suggestions, cumulative")
        axes.set(xlim=(0, 1), ylim=(0, 1))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower right")

    caption = (
        f"The top {exposure.count_top_items(10):,} of {exposure.item_count:,} {item_noun} have "
        f"{exposure.compute_top_fraction(10):.0%} of the suggestions, and the first has "
        f"{exposure.exposures[0]:,}. The Gini coefficient is {exposure.compute_gini():.2f}."
    )
    return render_chart(draw_curve, caption)


def plot_user_loads(counts: Mapping[str, ArrayLike], caption: str) -> Chart:
    """Plot the suggestion counts per user in descending order, one line per entry of `counts`."""
    sorted_loads = {name: np.sort(np.asarray(load))[::-1] for name, load in counts.items()}
    series = {name: (np.arange(1, len(load) + 1), load) for name, load in sorted_loads.items()}
    return plot_lines(
        series, caption, xlabel="users, by descending load", ylabel="suggestions", xscale="log"
    )


def plot_degree_distribution(degrees: Mapping[str, ArrayLike], caption: str) -> Chart:
    """Plot how many nodes have at least each degree, given the degree of every node."""
    counts = {
        name: np.unique(np.asarray(node_degrees), return_counts=True)
        for name, node_degrees in degrees.items()
    }
    return plot_degree_counts(counts, caption)


def plot_degree_counts(
    counts: Mapping[str, tuple[NDArray[Any], NDArray[Any]]], caption: str
) -> Chart:
    """Plot how many nodes have at least each degree, given ascending degrees and their counts."""
    series = {
        name: (degrees[degrees > 0], np.cumsum(node_counts[::-1])[::-1][degrees > 0])
        for name, (degrees, node_counts) in counts.items()
    }
    return plot_lines(
        series, caption, xlabel="degree", ylabel="nodes with at least", xscale="log", yscale="log"
    )
