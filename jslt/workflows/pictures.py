"""`plot`."""

from typing import TYPE_CHECKING

from jslt.estimators.results import Result
from jslt.llc.result import LLCEstimate
from jslt.workflows import geometry_plots, training_plots  # noqa: F401 (they register pictures)
from jslt.workflows.curve_plots import draw
from jslt.workflows.plots import new_figure, plot_diagnostics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(result: Result) -> "Figure":
    """A figure of a result. Bands and bars are two standard errors."""
    if isinstance(result, LLCEstimate):
        return plot_diagnostics(result)
    figure = new_figure(10, 4.2)
    draw(result, figure)
    names = ", ".join(dict.fromkeys(problem.name for problem in result.problems))
    figure.suptitle(result.headline + (f"\n{names}" if names else ""))
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    return figure
