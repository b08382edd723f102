"""`plot`."""

from typing import TYPE_CHECKING, Any

from jslt.llc.result import LLCEstimate
from jslt.workflows import geometry_plots, sweep_views, training_plots  # noqa: F401 (they register pictures)
from jslt.workflows.curve_plots import draw
from jslt.workflows.export import is_sweep
from jslt.workflows.plots import new_figure, plot_diagnostics
from jslt.workflows.profile import Profile

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def has_picture(result: Any) -> bool:
    drawn = draw.dispatch(type(result)) is not draw.dispatch(object)
    return drawn or is_sweep(result) or isinstance(result, LLCEstimate | Profile)


def plot(result: Any) -> "Figure":
    """A figure of a result or of a sweep. Bands and bars are two standard errors."""
    if is_sweep(result):
        return sweep_views.picture(result)
    if isinstance(result, Profile):
        return result.plot()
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
