"""Read PyTorch and Hugging Face checkpoints into the `params` of `from_torch`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jslt.core import tensors
from jslt.core.models import Untrained
from jslt.core.trees import PyTree
from jslt.interop.pytorch import STEP, require
from jslt.training.layouts import OPTIMIZER, by_step, locate

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
NO_WEIGHTS = r"\.|(optim|opt[_\d]|sched|scaler|rng_state|random_states|training_args)"


def find_checkpoints(place: str | Path) -> dict[int, Path]:
    """Files or folders with a number in their names. None where Orbax has saved."""
    folder = Path(place).expanduser()
    if not folder.is_dir() or any(any(folder.glob(f"{'*/' * n}_METADATA")) for n in (1, 2)):
        return {}
    found = {
        path.name: path
        for path in sorted(folder.iterdir())
        if re.search(r"\d", path.name)
        and (_weights_in(path) if path.is_dir() else _has_weights(path))
    }
    if any(re.search(r"-\d+-of-\d+\.", name) for name in found) or (
        not found and _weights_in(folder)
    ):
        raise ValueError(
            f"{folder} has no numbered checkpoints. If it is one, give the folder above."
        )
    if found:
        require("torch")
    return by_step(found)


def find_revisions(model: str, names: Sequence[str]) -> dict[int, Any]:
    """By the steps in their names, or if any has none, by their places in the list."""
    if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'revisions must be a list of names such as "step1000", not {names!r:.80}.')
    require("transformers")
    from jslt.interop import hub

    found = {revision.name: revision for revision in hub.revisions(model, names)}
    numbered = all(re.search(rf"{STEP}|[_-]\d+", name) for name in found)
    return by_step(found) if numbered else dict(enumerate(found.values()))


def restore(source: Any, like: PyTree, item: str | None) -> PyTree:
    """The stored weights for those of `like`, and beside them its buffers and frozen weights."""
    from jslt.interop import hub

    if not isinstance(like, Mapping) or not all(isinstance(name, str) for name in like):
        raise ValueError("For PyTorch's checkpoints, params must be that of jslt.from_torch.")
    if not isinstance(source, Path) or _is_pretrained(source):
        stored = hub.pretrained(source).state_dict()
    else:
        files = _weights_in(source) if source.is_dir() else [source]
        whole = len(files) == 1 or all("-of-" in file.name for file in files)
        stored = {
            name if whole else f"{file.stem}.{name}": tensor
            for file in files
            for name, tensor in hub.state_dict(file).items()
        }
    trained = {name: x for name, x in like.items() if not isinstance(x, Untrained)}
    # PEFT saves an adapter without its name.
    named = any(".default." in name for name in stored)
    places = {(k if named else k.replace(".default.", ".")).replace(".", "/"): k for k in trained}
    model = locate(source, list(places), {k.replace(".", "/"): x for k, x in stored.items()}, item)
    params = {name: x for name, x in like.items() if name not in trained}
    for place, tensor in model.items():
        name, values = places.get(place, place.replace("/", ".")), tensors.to_numpy(tensor).copy()
        if name in trained and values.shape != (shape := trained[name].shape):
            raise ValueError(f"{name} has shape {values.shape} in {source}, and {shape} in params.")
        if name in trained:
            params[name] = jnp.asarray(values, trained[name].dtype)
        elif not re.search(OPTIMIZER, name):
            params[name] = Untrained(jnp.asarray(values))
    return params


def _is_pretrained(path: Path) -> bool:
    config = path / "config.json"
    return config.is_file() and b'"architectures"' in config.read_bytes()


def _has_weights(path: Path) -> bool:
    return path.suffix in SUFFIXES and not re.match(NO_WEIGHTS, path.name)


def _weights_in(folder: Path) -> list[Path]:
    """Of one format."""
    files = sorted(filter(_has_weights, folder.iterdir()))
    return next(filter(None, ([x for x in files if x.suffix == end] for end in SUFFIXES)), [])
