"""The result that users hold."""

import dataclasses
import html

from jslt.estimators.averages import Measurement
from jslt.estimators.llc import Diagnostics
from jslt.estimators.traces import Traces
from jslt.estimators.verdict import Problem
from jslt.samplers.protocol import Sampler


@dataclasses.dataclass(frozen=True)
class Settings:
    """The question that was answered, and how."""

    nbeta: float
    localization: float
    precision: float
    max_steps: int
    chains: int
    batch_size: int
    sampler: Sampler  # as it stood at the end, in the preconditioner's coordinates
    preconditioner: str


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """A local learning coefficient, with its error and verdict. See docs/llc.md."""

    value: float
    stderr: float
    problems: tuple[Problem, ...]
    descent: float
    from_variance: Measurement
    from_two_temperatures: Measurement
    dimension: int
    steps: int
    gradient_evaluations: int
    settings: Settings
    diagnostics: Diagnostics | None
    traces: Traces

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def nbeta(self) -> float:
        return self.settings.nbeta

    @property
    def localization(self) -> float:
        return self.settings.localization

    def __repr__(self) -> str:
        rows = [f"  {name:<18}{text}" for name, text in self._rows()]
        return "\n".join([self.headline, *rows, *(f"  ! {p}" for p in self.problems)])

    def _repr_html_(self) -> str:
        rows = self._rows() + [(f"⚠ {p.name}", f"{p.cause} {p.fix}") for p in self.problems]
        cell = '<td style="text-align: left">{}</td>'
        body = "".join(
            f"<tr>{''.join(cell.format(html.escape(x)) for x in row)}</tr>" for row in rows
        )
        return f"<b>{html.escape(self.headline)}</b><table>{body}</table>"

    @property
    def headline(self) -> str:
        verdict = "reliable" if self.reliable else "NOT RELIABLE"
        value = Measurement(self.value, self.stderr)
        return f"LLC = {value}  ({verdict})   d/2 = {self.dimension / 2:,.10g}"

    def _rows(self) -> list[tuple[str, str]]:
        used = self.settings
        return [
            ("question", f"nbeta = {used.nbeta:.4g}, localization = {used.localization:.4g}"),
            ("descent", f"{self.descent:.3g}"),
            ("from variance", str(self.from_variance)),
            ("two temperatures", str(self.from_two_temperatures)),
            (
                "sampler",
                f"{type(used.sampler).__name__}, {used.chains} × {self.steps:,} steps, "
                f"batch size {used.batch_size}",
            ),
        ]
