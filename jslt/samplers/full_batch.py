"""blackjax's full-batch samplers. `init` runs blackjax's adaptation, for `warmup` steps."""

from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.adaptation.base import get_filter_adapt_info_fn
from blackjax.adaptation.mclmc_adaptation import MCLMCAdaptationState
from blackjax.adaptation.step_size import dual_averaging_adaptation

from jslt.data import trees
from jslt.data.trees import PyTree, Scalar, pytree_dataclass, static
from jslt.posteriors.builders import Posterior
from jslt.samplers.protocol import Info, full_batch_info


class TunedState(NamedTuple):
    """A blackjax state, with the kernel's settings and the gradients spent on finding them."""

    inner: Any
    settings: dict[str, jax.Array]
    warmup_gradients: jax.Array

    @property
    def position(self) -> PyTree:
        return self.inner.position


@pytree_dataclass
class MALA:
    """Metropolis-adjusted Langevin. `step_size` is SGLD's ε, and where dual averaging starts."""

    step_size: Scalar = 1e-3
    warmup: int = static(default=500)

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> TunedState:
        inner = blackjax.mala.init(position, posterior)
        half_step = _scalar(self.step_size / 2, position)  # blackjax's step size
        if self.warmup:
            start, update, final = dual_averaging_adaptation(target=0.574)

            def adapt(carry: Any, key: jax.Array) -> tuple[Any, None]:
                inner, averages = carry
                size = _scalar(jnp.exp(averages.log_step_size), position)
                inner, info = blackjax.mala.build_kernel()(key, inner, posterior, size)
                return (inner, update(averages, info.acceptance_rate)), None

            keys = jax.random.split(key, self.warmup)
            (inner, averages), _ = jax.lax.scan(adapt, (inner, start(half_step)), keys)
            half_step = _scalar(final(averages), position)
        return TunedState(inner, {"step_size": half_step}, jnp.asarray(1 + self.warmup))

    def step(
        self, key: jax.Array, state: TunedState, posterior: Posterior
    ) -> tuple[TunedState, Info]:
        inner, info = blackjax.mala.build_kernel()(key, state.inner, posterior, **state.settings)
        report = full_batch_info(state.inner, posterior, 1, info.acceptance_rate)
        return state._replace(inner=inner), report


@pytree_dataclass
class HMC:
    """Hamiltonian Monte Carlo, after window adaptation of the step and a diagonal mass.

    Each trajectory draws its step uniformly below the adapted one. That breaks resonances, and
    lets a chain into the narrow parts of a singular posterior. With `warmup=0`, `step_size`
    is used as given.
    """

    step_size: Scalar = 1e-2
    integration_steps: int | jax.Array = 32
    warmup: int = static(default=500)

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> TunedState:
        length = {"num_integration_steps": self.integration_steps}
        return _window_adaptation(blackjax.hmc, self, key, position, posterior, length)

    def step(
        self, key: jax.Array, state: TunedState, posterior: Posterior
    ) -> tuple[TunedState, Info]:
        settings = _settings(self, state)
        jitter_key, key = jax.random.split(key)
        settings["step_size"] *= jax.random.uniform(jitter_key, dtype=trees.dtype(state.position))
        inner, info = blackjax.hmc.build_kernel()(
            key, state.inner, posterior, num_integration_steps=self.integration_steps, **settings
        )
        report = full_batch_info(
            state.inner, posterior, self.integration_steps, info.acceptance_rate
        )
        return state._replace(inner=inner), report


@pytree_dataclass
class NUTS:
    """The No-U-Turn sampler, after window adaptation of the step and a diagonal mass."""

    step_size: Scalar = 1e-2
    max_doublings: int = static(default=10)
    warmup: int = static(default=500)

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> TunedState:
        depth = {"max_num_doublings": self.max_doublings}
        return _window_adaptation(blackjax.nuts, self, key, position, posterior, depth)

    def step(
        self, key: jax.Array, state: TunedState, posterior: Posterior
    ) -> tuple[TunedState, Info]:
        inner, info = blackjax.nuts.build_kernel()(
            key,
            state.inner,
            posterior,
            max_num_doublings=self.max_doublings,
            **_settings(self, state),
        )
        report = full_batch_info(
            state.inner, posterior, info.num_integration_steps, info.acceptance_rate
        )
        return state._replace(inner=inner), report


@pytree_dataclass
class MCLMC:
    """Microcanonical Langevin Monte Carlo, for two or more parameters.

    blackjax tunes the step, the decoherence length and a diagonal mass. There is no Metropolis
    test, so a small bias remains, which `energy_variance` (per dimension) controls.
    """

    step_size: Scalar = 1e-2
    energy_variance: float = static(default=5e-5)
    warmup: int = static(default=1000)

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> TunedState:
        momentum_key, key = jax.random.split(key)
        inner = blackjax.mclmc.init(position, posterior, momentum_key)
        step_size, steps = _scalar(self.step_size, position), 0
        settings = MCLMCAdaptationState(10 * step_size, step_size, _unit_mass(position))
        if self.warmup:
            # The third stage is left out: it stores every position to measure autocorrelation.
            inner, settings, steps = blackjax.mclmc_find_L_and_step_size(
                blackjax.mclmc.build_kernel(),
                self.warmup,
                inner,
                key,
                logdensity_fn=posterior,
                frac_tune1=0.4,
                frac_tune2=0.45,
                frac_tune3=0.0,
                desired_energy_var=self.energy_variance,
                params=settings,
            )
        return TunedState(inner, settings._asdict(), jnp.asarray(1 + 2 * steps))

    def step(
        self, key: jax.Array, state: TunedState, posterior: Posterior
    ) -> tuple[TunedState, Info]:
        inner, info = blackjax.mclmc.build_kernel()(key, state.inner, posterior, **state.settings)
        return state._replace(inner=inner), full_batch_info(
            state.inner, posterior, 2, info.nonans * 1.0
        )


def _window_adaptation(
    algorithm: Any,
    sampler: HMC | NUTS,
    key: jax.Array,
    position: PyTree,
    posterior: Posterior,
    fixed: dict[str, Any],
) -> TunedState:
    if not sampler.warmup:
        return TunedState(algorithm.init(position, posterior), {}, jnp.asarray(1))
    adaptation = blackjax.window_adaptation(
        algorithm,
        posterior,
        initial_step_size=_scalar(sampler.step_size, position),
        adaptation_info_fn=get_filter_adapt_info_fn(info_keys={"num_integration_steps"}),
        **fixed,
    )
    (inner, found), history = adaptation.run(key, position, sampler.warmup)
    settings = {name: found[name] for name in ("step_size", "inverse_mass_matrix")}
    return TunedState(inner, settings, 1 + history.info.num_integration_steps.sum())


def _settings(sampler: HMC | NUTS, state: TunedState) -> dict[str, jax.Array]:
    """The adapted settings, or else the sampler's own."""
    given = {
        "step_size": _scalar(sampler.step_size, state.position),
        "inverse_mass_matrix": _unit_mass(state.position),
    }
    return given | state.settings


def _unit_mass(position: PyTree) -> jax.Array:
    return jnp.ones(trees.size(position), trees.dtype(position))


def _scalar(value: Scalar, position: PyTree) -> jax.Array:
    return jnp.asarray(value, trees.dtype(position))
