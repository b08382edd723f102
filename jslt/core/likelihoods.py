"""`nll`: a loss that shows jslt its predictions and its padding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jslt.core import checks, parameters, tensors, trees
from jslt.core.streams import Reader, Stream
from jslt.core.trees import PyTree, pytree_dataclass, static

LIKELIHOODS = ("categorical", "bernoulli", "gaussian")
LABELS = ("data", "own")
SHARE_ERROR, FEWEST_ROWS = 0.002, 1024  # relative, in the share of padding of a sampled stream


def nll(
    predict: Callable[[PyTree, PyTree], jax.Array], likelihood: str, *, noise: float = 1.0
) -> Partial:
    """The negative log likelihood of `(inputs, labels)`, as a `loss_fn` with a loss for each token.

    Its mean is that over the real tokens: a negative class is padding. Any call that takes
    `labels="own"` needs such a loss. See docs/llc.md.

    Args:
        predict: `predict(params, inputs)` gives the logits or the means of a batch.
        likelihood: "categorical", "bernoulli" or "gaussian".
        noise: The standard deviation of a Gaussian.

    Example:
        >>> own = jslt.nll(lambda w, x: x @ w, "gaussian")
        >>> print(f"{jslt.estimate_llc(own, 5 * params, data, key=key, labels='own').value:.1f}")
        1.5
    """
    if tensors.is_module(predict):
        raise TypeError("Convert the module first: predict, params = jslt.from_torch(module, x).")
    if not callable(predict):
        raise TypeError(f"predict must be a function of (params, inputs), not {predict!r:.80}.")
    return as_loss(Likelihood(trees.as_pytree(predict), checked(likelihood, noise), likelihood))


def checked(likelihood: str, noise: float) -> float:
    if likelihood not in LIKELIHOODS:
        raise ValueError(f"likelihood must be one of {', '.join(LIKELIHOODS)}, not {likelihood!r}.")
    if (noise := checks.positive("noise", noise)) != 1 and likelihood != "gaussian":
        raise ValueError(f"A {likelihood} likelihood has no noise to set.")
    return noise


@pytree_dataclass
class Likelihood:
    predict: Partial
    noise: Any
    name: str = static()
    share: Any = None  # of the tokens that are real. With none, that of the batch
    teacher: Any = None  # the weights, and the rest, of the model whose predictions are the labels

    def __call__(self, params: PyTree, batch: PyTree = None) -> jax.Array:
        inputs, labels = parts(batch)
        outputs = self._outputs(params, inputs)
        if labels is not None:
            labels = self._fitted(jnp.asarray(labels), outputs.shape)
        if self.teacher is not None:
            weights, frozen = self.teacher
            losses = self._divergence(self._outputs(frozen.merge(weights), inputs), outputs)
        elif labels is None:
            raise ValueError('jslt.nll needs data of (inputs, labels), unless labels="own".')
        else:
            losses = self._loss(outputs, labels)
        if not self.pads(labels) or labels.shape != losses.shape:
            return losses
        share = (labels >= 0).mean() if self.share is None else self.share
        return jnp.where(labels < 0, 0, losses) / jnp.where(share > 0, share, 1)

    def pads(self, labels: Any) -> bool:
        return labels is not None and self.name != "gaussian"

    def _outputs(self, params: PyTree, inputs: PyTree) -> jax.Array:
        outputs = self.predict(params, inputs)
        if not parameters.is_floating_array(outputs):
            raise TypeError(
                f"predict must return one array of logits or means, not {type(outputs).__name__}."
            )
        if self.name == "categorical" and (outputs.ndim < 2 or outputs.shape[-1] < 2):
            raise ValueError(
                f"A categorical likelihood needs logits of (rows, …, classes), not {outputs.shape}."
            )
        return trees.widen(outputs)

    def _fitted(self, labels: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """One for each token, or for a categorical likelihood a probability for each class."""
        for wanted in (shape, shape[:-1])[: 1 + (self.name == "categorical")]:
            if [n for n in labels.shape if n != 1] == [n for n in wanted if n != 1]:
                return labels.reshape(wanted)
        raise ValueError(
            f"predict gives shape {shape}, and labels of {labels.shape} do not fit it."
        )

    def _loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        if self.name == "gaussian":
            return -jax.scipy.stats.norm.logpdf(labels, outputs, self.noise)
        if self.name == "bernoulli":
            chances = jnp.where(labels > 1, jnp.nan, labels).clip(0)
            return -_weighted(jnp.stack([1 - chances, chances], -1), self._log_chances(outputs))
        if labels.shape == outputs.shape:
            return -_weighted(jnp.where(labels < 0, jnp.nan, labels), self._log_chances(outputs))
        # A label that is no class gives NaN.
        count = outputs.shape[-1]
        chosen = labels.clip(0)[..., None] == jnp.arange(count)  # a gather's gradient is dearer
        picked = jnp.where(chosen, self._log_chances(outputs), 0).sum(axis=-1)
        return jnp.where((labels % 1 == 0) & (labels < count), -picked, jnp.nan)

    def _divergence(self, truth: jax.Array, outputs: jax.Array) -> jax.Array:
        if self.name == "gaussian":
            return ((outputs - truth) / self.noise) ** 2 / 2
        true, change = self._log_chances(truth), jnp.where(jnp.isinf(truth), 0, outputs - truth)
        if self.name == "bernoulli":
            change = jnp.stack([jnp.zeros_like(change), change], -1)
        # log E[exp(x)], for the centred change x of the logits. As a sum of terms that are not
        # negative it keeps its digits, however sure the model is and however small the change.
        x = change - _weighted(chances := jnp.exp(true), change)[..., None]
        near, shift = chances * jnp.expm1(jnp.minimum(x, 2)), (true + x - 50).max(-1).clip(0)
        far = jnp.exp(true + x - shift[..., None]) - chances
        return shift + jnp.log1p((jnp.where(x < 1, near, far) - chances * x).sum(axis=-1))

    def _log_chances(self, logits: jax.Array) -> jax.Array:
        if self.name == "bernoulli":
            return jax.nn.log_sigmoid(jnp.stack([-logits, logits], -1))
        ruled_out = jnp.isneginf(logits).all(axis=-1, keepdims=True)  # as at a padded token
        return jax.nn.log_softmax(jnp.where(ruled_out, 0, logits))


def for_data(loss_fn: Any, data: PyTree) -> Any:
    """Any `nll` in the loss learns the data's share of padding, which makes rows independent."""

    def counted(found: Likelihood) -> Likelihood:
        first = data.reader.first if isinstance(data, Stream) else data
        if found.share is not None or not found.pads(parts(first)[1]):
            return found
        counts = _counts(parts(data)[1]) if first is data else _streamed_counts(data.reader)
        if not isinstance(counts, jax.core.Tracer):
            if counts[0] == 0:
                raise ValueError("Every label is negative, which marks padding.")
            if found.name == "bernoulli" and counts[1] == 0 and counts[0] < counts[2]:
                raise ValueError("Bernoulli labels are 0 and 1, not −1 and 1: −1 marks padding.")
        return replace(found, share=counts[0] / counts[2])

    return _each(counted, loss_fn)


def unweighted(loss_fn: Any) -> Any:
    """Each real token has its own loss, however much padding there is."""
    return _each(lambda found: replace(found, share=1.0), loss_fn)


def with_labels(loss_fn: Any, labels: str, params: PyTree) -> Any:
    """With "own", the loss becomes the KL divergence from the predictions at `params`."""
    if checked_labels(labels) == "data":
        return loss_fn
    if not _found(loss_fn):
        raise ValueError(
            'labels="own" needs to see the predictions: give loss_fn=jslt.nll(predict, likelihood).'
        )
    has_arrays = any(map(parameters.is_floating_array, jax.tree.leaves(params)))
    teacher = parameters.split(params, None, parameters.loose_numbers(params) if has_arrays else ())
    return _each(lambda found: replace(found, teacher=teacher), loss_fn)


def checked_labels(labels: Any) -> str:
    if not isinstance(labels, str) or labels not in LABELS:
        raise ValueError(f'labels must be "data" or "own", not {labels!r:.80}.')
    return labels


def has_labels(data: PyTree) -> bool:
    return parts(data.reader.first if isinstance(data, Stream) else data)[1] is not None


def as_loss(likelihood: Likelihood) -> Partial:
    return Partial(_call, likelihood)


def alone(loss_fn: Any) -> Likelihood | None:
    """That of a loss which is an `nll` and nothing more."""
    return loss_fn.args[0] if isinstance(loss_fn, Partial) and loss_fn.func is _call else None


def _call(likelihood: Likelihood, params: PyTree, batch: PyTree = None) -> jax.Array:
    return likelihood(params, batch)


def parts(batch: PyTree) -> tuple[PyTree, Any]:
    """Anything but a pair is the inputs alone."""
    if not isinstance(batch, tuple | list) or len(batch) > 2:
        return batch, None
    return batch[0], batch[1] if len(batch) == 2 else None


def _counts(labels: Any) -> Any:
    """Of the real labels, the zeros and all."""
    xp = jnp if isinstance(labels, jax.Array) else np
    return xp.array([(labels >= 0).sum(), (labels == 0).sum(), float(labels.size)])


def _streamed_counts(reader: Reader) -> np.ndarray:
    """A sampled stream is read until the share of real labels is known well enough."""
    counts, rows, squares = np.zeros(3), 0, 0.0
    for chunk in reader.chunks():
        labels = parts(chunk)[1]
        real = (labels >= 0).reshape(len(labels), -1).sum(axis=1, dtype=float)
        counts, rows, squares = counts + _counts(labels), rows + len(labels), squares + real @ real
        variance = (squares - counts[0] ** 2 / rows) * (1 - rows / reader.rows)
        if reader.sampled and rows >= FEWEST_ROWS and variance < (SHARE_ERROR * counts[0]) ** 2:
            break
    return counts


def _weighted(chances: jax.Array, values: jax.Array) -> jax.Array:
    return (chances * jnp.where(chances == 0, 0, values)).sum(axis=-1)


def _is_one(node: Any) -> bool:
    return isinstance(node, Likelihood)


def _found(loss_fn: Any) -> bool:
    return isinstance(loss_fn, Partial) and any(map(_is_one, jax.tree.leaves(loss_fn, _is_one)))


def _each(change: Callable[[Likelihood], Likelihood], loss_fn: Any) -> Any:
    if not _found(loss_fn):
        return loss_fn
    return jax.tree.map(lambda x: change(x) if _is_one(x) else x, loss_fn, is_leaf=_is_one)
