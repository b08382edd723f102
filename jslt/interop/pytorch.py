"""`from_torch` and `torch_components`. They import torch on their first call."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial

from jslt.core import tensors
from jslt.core.masks import Mask
from jslt.core.models import Untrained
from jslt.core.trees import PyTree

STEP = r"step[=_-]?(\d+)"  # in the name of a checkpoint or a revision


def from_torch(
    module: Any, example_inputs: PyTree
) -> tuple[Callable[[PyTree, PyTree], PyTree], dict[str, jax.Array]]:
    """A PyTorch module in evaluation mode, as a pure JAX function. See docs/pytorch.md.

    The result is checked against the module on the example, and the module is left as it was.

    Args:
        module: A `torch.nn.Module`, on any device and in any floating-point type.
        example_inputs: A few rows: a tensor, a tuple of positional inputs or a dict of named ones.

    Returns:
        `predict(params, inputs)`, which takes any number of rows and gives the logits of a
        Hugging Face model, and `params`, the parameters that are not frozen, by name.

    Example:
        >>> import torch
        >>> predict, weights = jslt.from_torch(torch.nn.Linear(3, 2), torch.randn(4, 3))
        >>> sorted(weights), predict(weights, data[0]).shape
        (['bias', 'weight'], (100, 2))
    """
    _check_module(module)
    from jslt.interop import conversion, modules

    converted, state = conversion.Conversion(module, example_inputs), modules.state(module)
    fixed = {name: x.value for name, x in state.items() if isinstance(x, Untrained)}
    if len(fixed) == len(state):
        raise ValueError("The module has no parameter that is not frozen. Call requires_grad_().")
    return Partial(converted, fixed), {k: x for k, x in state.items() if k not in fixed}


def torch_components(model: Any, *kinds: str) -> dict[str, Mask]:
    """Masks of a Hugging Face language model by name, such as "head 2.0". See docs/components.md.

    Args:
        kinds: Any of "layers", "mlps", "heads" and "groups". The default is "heads". A head has
            the weights that it alone uses, and a group those of all heads that share their keys.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=8))
        >>> jslt.torch_components(model)["head 0.1"]
        head 0.1: 140 weights
          transformer.h.0.attn.c_attn.weight  96 of 192
          transformer.h.0.attn.c_attn.bias    12 of 24
          transformer.h.0.attn.c_proj.weight  32 of 64
    """
    _check_module(model)
    from jslt.interop import components

    return components.find(model, kinds or ("heads",))


def require(package: str) -> None:
    if not importlib.util.find_spec(package):
        raise ValueError('This needs the torch extra. In a clone: pip install ".[torch]"')


def _check_module(module: Any) -> None:
    if not tensors.is_module(module):
        raise TypeError(f"This needs a torch.nn.Module, not a {type(module).__name__}.")


def as_params(model: PyTree) -> PyTree:
    """A PyTorch module's present tensors, for its `predict`. Anything else stays as it is."""
    if not tensors.is_module(model):
        return model
    from jslt.interop import conversion

    return conversion.live_state(model)
