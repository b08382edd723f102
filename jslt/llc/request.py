"""The checked settings of `estimate_llc`, which every call that samples locally shares."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jslt.core import checks, likelihoods, memory, parameters, precision, trees
from jslt.core.losses import LossFn
from jslt.core.parameters import Weights
from jslt.core.trees import PyTree
from jslt.llc import question, units
from jslt.llc.length_scales import LengthScales
from jslt.llc.plan import COPIES, heat_share, plan_run
from jslt.llc.run import Run
from jslt.runtime import shortcuts
from jslt.runtime.devices import threads_for
from jslt.runtime.driver import Report
from jslt.runtime.shortcuts import Shortcuts
from jslt.runtime.target import LARGE, Target, prepare
from jslt.samplers.protocol import Sampler


@dataclasses.dataclass
class Request:
    key: jax.Array
    nbeta: float | None = None
    localization: PyTree = None
    mask: PyTree = None
    precision: float = 0.01
    max_steps: int | None = None
    chains: int | None = None
    batch_size: int | None = None
    sampler: Sampler | None = None
    progress: bool | None = None
    radius: float | None = None
    labels: str = "data"
    level: bool | None = None  # as in a result; it is no setting

    @classmethod
    def of(cls, key: jax.Array, settings: dict[str, Any], **defaults: Any) -> "Request":
        known = [field.name for field in dataclasses.fields(cls)][1:-1]
        if unknown := set(settings) - set(known):
            raise TypeError(f"There is no setting {min(unknown)!r}. There are: {', '.join(known)}.")
        return cls(key, **defaults | settings)

    def __post_init__(self) -> None:
        self.key = checks.prng_key(self.key)
        self.precision = checks.positive("precision", self.precision)
        likelihoods.checked_labels(self.labels)
        checks.one_hold(self.localization, self.radius)
        numbers = ["nbeta", "radius", *["localization"] * (not checks.is_tree(self.localization))]
        for name in (*numbers, "max_steps", "chains", "batch_size"):
            check = checks.positive if name in numbers else checks.count
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check(name, value))
        if self.sampler is not None:
            self.batch_size = _check_sampler(self.sampler, self.batch_size)

    def planned(self, target: Target, scales: LengthScales, heat: float = 0.0) -> Run:
        run = plan_run(
            target,
            scales,
            self.key,
            precision=self.precision,
            heat=heat_share(heat / 3 or self.precision),
            max_steps=self.max_steps,
            chains=self.chains,
            minibatches=self.batch_size is not None and self.batch_size < target.rows,
            sampler=self.sampler,
        )
        return run._replace(asked={"radius": self.radius, "level": self.level})

    def locate(
        self, loss_fn: LossFn, params: PyTree, data: PyTree, report: Report, trials: bool = True
    ) -> "Located":
        """Check the problem, and fill in the question."""
        variant = jax.tree.structure(self.sampler), self.chains
        problem = loss_fn, params, data, self.mask, self.nbeta, self.batch_size
        target = prepare(*problem, report, variant, labels=self.labels)
        if target.frozen.trained and shortcuts.pays(target):
            target = Shortcuts(target).shortened(target, self.batch_size)
        return self._locate(target, loss_fn, params, report, trials)

    def _locate(
        self,
        target: Target,
        loss_fn: LossFn,
        params: PyTree,
        report: Report,
        trials: bool = True,
        sizes: Weights | None = None,
    ) -> "Located":
        # The reference's weights would take the chains' memory.
        large = target.dimension > LARGE and not target.plain
        lean = dataclasses.replace(target, reference=None) if large else target
        request, spent = dataclasses.replace(self, nbeta=target.nbeta), 0
        plain = functools.cache(lambda: LengthScales(lean))

        def scales_in(found: Weights) -> LengthScales:
            own = lean.in_units(found)
            return plain().of(own) if own.units is None else LengthScales(own)

        def balanced() -> LengthScales:
            # A step that is set by hand is in the user's units.
            if self.sampler or len(lean.center) == 1:
                return plain()
            return scales_in(units.balanced_sizes(lean.posterior, lean.center, lean.batch_size))

        if self.localization is None:
            parts = target.loss_fn, params, target.given, target.split, target.batch_size
            scales = scales_in(
                {k: sizes[k] for k in target.center} if sizes else units.leaf_sizes(*parts)
            )
        if self.localization is None and self.radius is None:
            trial = self._trial().planned if trials else None
            radius, localization, spent = question.default(scales, balanced, trial, report)
            request.radius, request.localization, request.level = radius, localization, not radius
        if request.radius is not None:
            held = scales.target.at_radius(request.radius)
        elif checks.is_tree(request.localization):
            scales = scales_in(units.widths(request.localization, params, target.split))
            held = scales.target.at_radius(1.0)
        else:
            held = (scales := plain()).target.localized(request.localization)
        reference = target.reference and target.reference.in_units(held.units)
        checked = dataclasses.replace(held, reference=reference)
        at_chains = target.plain and reference  # which are always compared, if it has a shortcut
        rounding = 0.0 if at_chains else checked.inner_rounding(scales.nudges(held.localization))
        # λ is at most d/2. The chains are compared again, once the answer's size is known.
        if rounding > self.precision * target.dimension / 20:
            precision.widen()
        is_whole = self.mask is None and shortcuts.pays(target)
        shared = Shortcuts(target) if is_whole else None
        return Located(request, loss_fn, params, shared, held, scales, rounding, spent)

    def _trial(self) -> "Request":
        """Its key is fixed, so that the question does not depend on the user's."""
        steps = min(question.TRIAL_STEPS, (self.max_steps or 2**30) // (2 * question.TRIALS))
        return Request(
            jax.random.key(0, impl=jax.random.key_impl(self.key)),
            precision=question.TRIAL_PRECISION,
            max_steps=max(steps, 1),
            chains=self.chains,
            batch_size=self.batch_size,
        )


@dataclasses.dataclass
class Located:
    """A checked problem with its question."""

    request: Request
    loss_fn: LossFn
    params: PyTree
    shortcuts: Shortcuts | None  # for its parts, if it is a whole model and a large one
    target: Target
    scales: LengthScales
    rounding: float
    gradients: int  # of a row each, that the default took

    @property
    def data(self) -> PyTree:
        return self.target.given.data

    @contextlib.contextmanager
    def run(self, heat: float = 0.0, **changes: Any) -> Iterator[Run]:
        """`heat` is its share of the energy, if not the one for this precision."""
        request = dataclasses.replace(self.request, **changes)
        run = request.planned(self.target, self.scales, heat)._replace(inner_rounding=self.rounding)
        with contextlib.closing(run.mapper):
            yield run.spending(self.gradients // run.target.batch_size)

    def part(self, mask: PyTree, report: Report) -> "Located":
        """The same question, of other weights."""
        request = dataclasses.replace(self.request, mask=mask)
        if mask is self.request.mask:
            return self
        if self.shortcuts is None:
            return request.locate(self.loss_fn, self.params, self.data, report)
        target = self.shortcuts.part(self.params, mask)
        if target.dimension == self.target.dimension:
            return self
        target = self.shortcuts.shortened(target, request.batch_size)
        sizes = self.target.units if request.radius else None
        found = request._locate(target, self.loss_fn, self.params, report, sizes=sizes)
        found.scales.learned = self.scales.learned
        return found

    def workers(self, masks: Iterable[PyTree]) -> int:
        """How many parts to run at once. On an accelerator, the chains of one fill the device."""
        target = self.target
        if self.shortcuts is None or (cores := threads_for(target.posterior.loss_fn)) == 1:
            return 1
        chains, capacity = self.request.chains or 2, memory.device_capacity()
        weights = max(trees.size(parameters.split(self.params, mask)[0]) for mask in masks)
        chain = COPIES * weights * trees.dtype(target.center).itemsize
        chain += target.batch_size * target.bytes_per_row
        fitting = capacity / 2 / (chains * chain + shortcuts.KEPT_SHARE * capacity)
        # One more than fills the cores, since tracing and compiling leave some idle.
        return max(min(cores // chains + 1, int(fitting)), 1)


def _check_sampler(sampler: Sampler, batch_size: int | None) -> int | None:
    """Check a hand-set sampler, and return the batch size to use."""
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be one such as jslt.SGLD(step_size=1e-4), not {sampler!r}.")
    for name in ("step_size", "friction", "batches", "anchor_period", "integration_steps"):
        if getattr(sampler, name, None) is not None:
            checks.positive(name, getattr(sampler, name))
    own = getattr(sampler, "batch_size", None)
    if own is None:
        return batch_size
    if batch_size not in (None, own):
        raise ValueError(f"batch_size is {batch_size}, but the sampler's is {own}. Give only one.")
    return checks.count("batch_size", own)
