"""Kinetic Langevin dynamics on minibatches."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jslt.core import batches, bits, trees
from jslt.core.builders import Anchor, Posterior
from jslt.core.gradients import accumulate
from jslt.core.trees import PyTree, Scalar, pytree_dataclass, static
from jslt.samplers.protocol import Info, keep_in_support, minibatch_info


class KineticState(NamedTuple):
    position: PyTree
    momentum: PyTree


class AnchoredState(NamedTuple):
    position: PyTree
    momentum: PyTree
    anchor: Anchor
    countdown: jax.Array  # steps until the anchor moves


@pytree_dataclass
class KineticLangevin:
    """BAOAB with the momentum kept between steps, and noise from packed bits.

    On a quadratic it has no step-size bias, and is stable while `step_size` is below
    2 / √(top curvature). A step averages `batches` gradients, or makes an exact pass over the
    data if they would cover it. With an `anchor_period`, a pass about that many steps apart
    cancels most of the batches' noise, as in SVRG. The loss then needs forward derivatives.

    Example:
        >>> posterior = jslt.log_posterior(loss_fn, prior, data)
        >>> sampler = jslt.KineticLangevin(step_size=0.05, friction=5.0, batch_size=32)
        >>> jslt.run_chains(key, sampler, posterior, params, draws=100).info.loss.shape
        (4, 100)

    References:
        Leimkuhler and Matthews (2013); Dubey et al. (2016).
    """

    step_size: Scalar
    friction: Scalar
    batch_size: int | None = static(default=None)
    batches: int | jax.Array = 1
    anchor_period: Scalar | None = None

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> Any:
        state = KineticState(position, bits.near_normal(key, position))
        if self.anchor_period is None:
            return state
        zero = jnp.zeros((), trees.dtype(position))
        return AnchoredState(*state, Anchor(position, zero, optax.tree.zeros_like(position)), zero)

    def step(self, key: jax.Array, state: Any, posterior: Posterior) -> tuple[Any, Info]:
        if (period := self.anchor_period) is None:
            return self.move(key, state, posterior, 1.0)
        # Under `vmap` both branches run, and only this count spares the pass.
        count = (state.countdown <= 0) * batches.batches_per_pass(posterior.data, self.batch_size)

        def renewed() -> tuple[Anchor, jax.Array]:
            zero = optax.tree.zeros_like(at := state.position)
            reading, gradient = accumulate(posterior, at, zero, 1.0, key, self.batch_size, count)
            # At random, so that the statistics after a window see anchors of every age.
            share = jax.random.uniform(jax.random.fold_in(key, 1), minval=0.75, maxval=1.25)
            fresh = Anchor(at, reading.loss, gradient), share * period
            return optax.tree.cast_like(fresh, state[2:])

        anchor, countdown = jax.lax.cond(count > 0, renewed, lambda: state[2:])
        anchored = dataclasses.replace(posterior, anchor=anchor)
        moved, info = self.move(key, KineticState(*state[:2]), anchored, 1.0)
        info = info._replace(gradients=2 * info.gradients + count)
        return AnchoredState(*moved, anchor, countdown - 1), info

    def move(
        self, key: jax.Array, state: KineticState, posterior: Posterior, noise: Scalar
    ) -> tuple[KineticState, Info]:
        """A step with its noise scaled. With none, it is gradient descent with momentum."""
        position, momentum = state
        h, damping = self.step_size, self.step_size * self.friction
        reading, kicked = accumulate(
            posterior, position, momentum, -h * posterior.nbeta, key, self.batch_size, self.batches
        )
        kicked = trees.add(kicked, h, jax.grad(posterior.prior.log_prob)(position))
        momentum = trees.add(
            trees.scale(jnp.exp(-damping), kicked),
            noise * jnp.sqrt(-jnp.expm1(-2 * damping)),
            bits.near_normal(key, position),
        )
        moved = KineticState(trees.add(position, h / 2, trees.add(kicked, 1.0, momentum)), momentum)
        gradients = jnp.minimum(
            self.batches, batches.batches_per_pass(posterior.data, self.batch_size)
        )
        return keep_in_support(posterior, state, moved), minibatch_info(reading, gradients)

    def gradient_used(self, before: KineticState, after: KineticState) -> PyTree:
        """The estimate of ∇U behind a step, which the step itself never stores."""
        h = self.step_size
        kicked = trees.add(
            trees.scale(-1.0, after.momentum),
            2 / h,
            trees.add(after.position, -1.0, before.position),
        )
        return trees.scale(1 / h, trees.add(before.momentum, -1.0, kicked))

    def virial(self, before: KineticState, after: KineticState) -> jax.Array:
        return trees.dot(before.position, self.gradient_used(before, after))


@pytree_dataclass
class Coupled:
    """A chain beside a noise-free one that sees the same batches, and so sinks to the mode.

    Every leaf of the state has a leading axis of two. The loss is the difference of theirs.
    """

    inner: KineticLangevin

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> KineticState:
        kick = self.inner.init(key, jax.tree.map(lambda w: w[0], position), posterior).momentum
        return KineticState(position, jax.tree.map(lambda p: jnp.stack([p, 0 * p]), kick))

    def step(self, key: jax.Array, state: Any, posterior: Posterior) -> tuple[Any, Info]:
        move = jax.vmap(self.inner.move, (None, 0, None, 0))
        state, info = move(key, state, posterior, jnp.array([1.0, 0.0]))
        return state, Info(info.loss[0] - info.loss[1], *(x[0] for x in info[1:]))

    def virial(self, before: KineticState, after: KineticState) -> jax.Array:
        """About the noise-free chain."""
        own = jax.tree.map(lambda pair: pair[0], self.inner.gradient_used(before, after))
        return trees.dot(jax.tree.map(lambda pair: pair[0] - pair[1], before.position), own)
