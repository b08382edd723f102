"""The host loop: find the mode, sample until the estimate is good enough, give the verdict."""

import math

import numpy as np

from jslt.estimators import traces, verdict
from jslt.estimators.averages import Measurement
from jslt.estimators.estimate import Estimate, Settings
from jslt.estimators.llc import Diagnostics, Setting, baseline_free_estimates, local_learning_coefficient
from jslt.estimators.traces import Window
from jslt.estimators.verdict import Problem
from jslt.llc.progress import Report
from jslt.samplers.heat import is_accounted_for, is_adjusted
from jslt.tuning.mode import BadGradientError, Mode, find_mode
from jslt.tuning.runs import WINDOW, Run
from jslt.tuning.target import explain_bad_gradient

LEAST_WINDOWS = 16
GROWTH = 1.25  # of the run between two looks at the estimate
UNKNOWN = Measurement(math.nan, math.nan)


class Measurer:
    def __init__(self, run: Run, precision: float, report: Report) -> None:
        self.run, self.target, self.report = run, run.target, report
        self.setting = Setting(
            run.target.dimension,
            run.target.localization,
            run.frame.thermal_width,
            precision,
            is_adjusted(run.sampler),
            is_accounted_for(run.sampler),
        )
        self.windows: list[Window] = []
        self.mode = Mode(run.frame.origin, 0.0, 0.0, math.inf, 0)
        self.rebased = 0.0  # the energy of the centre above the posterior's baseline

    def measure(self) -> Estimate:
        try:
            self._start()
            return self._sample()
        except KeyboardInterrupt:
            if not self.windows:
                raise
            return self._estimate(verdict.INTERRUPTED)

    def _start(self) -> None:
        try:
            mode = self._search(self.setting.precision * max(self.target.dimension / 5000, 0.02))
        except BadGradientError:
            raise explain_bad_gradient(self.target) from None
        self.run.frame.move_origin(mode.position)
        self.rebased = -mode.energy
        self.mode = mode._replace(position=self.run.frame.origin, energy=0.0)
        self.report("warming up", 0.0)
        self.run.start()

    def _search(self, tolerance: float) -> Mode:
        run, frame, target = self.run, self.run.frame, self.target
        chains = run.ensemble.chains
        mode = find_mode(
            frame.posterior,
            self.mode.position,
            batch_size=target.batch_size,
            width=frame.width,
            least_curvature=frame.least_curvature,
            tolerance=tolerance,
            max_passes=min(int(run.steps_left * chains / 4 / target.per_pass), 5000),
            memory=int(np.clip(2 * chains - 2, 1, 12)),
            on_pass=lambda: self.report("finding the mode", 0.0),
        )
        target.gradients += mode.passes * target.per_pass
        return mode

    def _sample(self) -> Estimate:
        run, next_look = self.run, 4
        while (window := run.next_window()) is not None:
            self.windows.append(window)
            first_draw = (len(self.windows) - 1) * WINDOW
            if diverged := verdict.divergence(window, first_draw, self.target.dimension):
                return self._result(UNKNOWN, [diverged])
            if len(self.windows) < next_look:
                continue
            next_look = 4 * math.ceil(GROWTH * len(self.windows) / 4)
            estimate = self._estimate()
            if len(self.windows) >= LEAST_WINDOWS and self._is_final(estimate):
                return estimate
        return self._estimate(out_of_steps=True)

    def _is_final(self, estimate: Estimate) -> bool:
        found, allowed = estimate.diagnostics, self.setting.precision * abs(estimate.value)
        assert found is not None
        names = {problem.name for problem in estimate.problems}
        if names and names <= verdict.LASTING:
            return math.hypot(found.monte_carlo_error, found.drift_error) <= max(allowed, found.heat_error / 2)
        # An error that is itself estimated would stop the run whenever it came out too small.
        return not names and math.hypot(estimate.stderr, found.monte_carlo_error) <= allowed

    def _estimate(self, *problems: Problem, out_of_steps: bool = False) -> Estimate:
        precision, max_steps = self.setting.precision, self.run.max_steps
        if not self.windows:
            return self._result(UNKNOWN, [verdict.out_of_steps(*UNKNOWN, precision, max_steps)])
        record = self._record()
        value, found = local_learning_coefficient(record, self.setting, self.mode.error)
        if len(self.windows) >= LEAST_WINDOWS and not (problems or out_of_steps) and self.mode.error > precision * abs(value) / 4 > 0:
            self.mode = self._search(precision * abs(value) / 10)
            record = self._record()
            value, found = local_learning_coefficient(record, self.setting, self.mode.error)
        free = baseline_free_estimates(record, value)
        named = [*problems, *verdict.judge(record, value, found, free[0], self.setting)]
        if out_of_steps and (len(self.windows) < LEAST_WINDOWS or not found.stderr <= precision * abs(value)):
            named.append(verdict.out_of_steps(value, found.stderr, precision, max_steps))
        measured = Measurement(value, found.stderr)
        done = min((precision * value / found.stderr) ** 2, 1.0) if found.stderr else 0.0
        self.report(f"LLC {measured} after {self.run.steps:,.0f} steps", done)
        import os
        if os.environ.get("DEBUG"): print("LOOK", len(self.windows), int(self.run.steps), measured, f"mc {found.monte_carlo_error:.2g} drift {found.drift} heat {found.heat:.3g} base {found.baseline_error:.2g} vir {found.virial_ratio} rhat {found.r_hat:.2f} ess {found.effective_draws:.0f} var {free[0]} r {record.distance[:,-1].mean():.3g}", [p.name for p in named], self.run.sampler if self.setting.adjusted else "", flush=True)
        return self._result(measured, named, found, free)

    def _record(self) -> Window:
        if not self.windows:
            return Window(*[np.empty((self.run.ensemble.chains, 0))] * len(Window._fields))
        record = traces.join(self.windows)
        return record._replace(energy=record.energy - self.mode.energy)

    def _result(
        self,
        measured: Measurement,
        problems: list[Problem],
        diagnostics: Diagnostics | None = None,
        free: tuple[Measurement, Measurement] = (UNKNOWN, UNKNOWN),
    ) -> Estimate:
        run, target = self.run, self.target
        return Estimate(
            value=measured.value,
            stderr=measured.stderr,
            problems=tuple(problems),
            descent=self.rebased - self.mode.energy,
            from_variance=free[0],
            from_two_temperatures=free[1],
            dimension=target.dimension,
            steps=math.ceil(run.steps),
            gradient_evaluations=target.gradients * target.batch_size,
            settings=Settings(
                target.nbeta,
                target.localization,
                self.setting.precision,
                run.max_steps,
                run.ensemble.chains,
                target.batch_size,
                run.sampler,
                run.frame.name,
            ),
            diagnostics=diagnostics,
            traces=self._record(),
        )
