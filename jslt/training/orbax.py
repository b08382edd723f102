"""Read Orbax checkpoints into the shape of a user's model. Needs the checkpoints extra."""

import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jslt.data import models
from jslt.data.parameters import is_array
from jslt.data.trees import PyTree

MARKER = "_METADATA"  # the file that every saved tree has


def find_checkpoints(folder: Path) -> dict[int, Path]:
    """Finished checkpoints by step, in order: folders called 100, checkpoint_100 or step-100."""
    if not folder.is_dir():
        raise ValueError(f"There is no folder {folder}.")
    found: dict[int, Path] = {}
    for path in sorted(folder.resolve().iterdir()):
        named = re.fullmatch(r"\D*(\d+)", path.name)
        # Other numbered folders, such as logs1, count only if they hold a saved tree.
        saved = path.is_dir() and (path.name.isdigit() or _trees(path))
        if named and saved and ocp.path.step.TMP_DIR_SUFFIX not in path.name:
            if (step := int(named[1])) in found:
                raise ValueError(f"{found[step].name} and {path.name} are both step {step}.")
            found[step] = path
    if not found:
        alone = " It is one checkpoint: give the folder above it." if _trees(folder) else ""
        raise ValueError(f"{folder} has no checkpoints, in folders such as 100 or step_100.{alone}")
    return dict(sorted(found.items()))


def restore(path: Path, like: PyTree, item: str | None) -> PyTree:
    """A copy of `like` with the stored arrays of the same names. Optimiser state is not read."""
    tree, graph = models.take_apart(like)
    leaves, structure = jax.tree.flatten(tree)
    wanted = {
        leaf.name: index
        for index, leaf in enumerate(models.describe(tree))
        if (is_array(leaves[index]) or isinstance(leaves[index], jax.ShapeDtypeStruct))
        and "opt_state" not in leaf.name.split("/")
        and not jax.dtypes.issubdtype(leaves[index].dtype, jax.dtypes.prng_key)
    }
    needed = [
        name for name, index in wanted.items() if jnp.issubdtype(leaves[index].dtype, jnp.floating)
    ]
    if not needed:
        raise ValueError("params has no floating-point array for a checkpoint to replace.")
    try:
        contents = {folder: _contents(folder) for folder in _trees(path)}
    except Exception as error:  # Orbax raises many kinds
        raise _unreadable(path, error) from error
    stored = {
        "/".join([*folder.relative_to(path).parts, name]): (folder, name)
        for folder, content in contents.items()
        for name in _named(content)
    }
    if not stored:
        raise ValueError(f"{path} holds no finished Orbax checkpoint.")
    places = _locate(path, list(wanted), needed, list(stored), item)
    for folder, content in contents.items():
        own = {
            stored[place][1]: name for name, place in places.items() if stored[place][0] == folder
        }
        for place, array in _read(folder, content, set(own)).items():
            index = wanted[own[place]]
            if array.shape != leaves[index].shape:
                raise ValueError(
                    f"{own[place]} has shape {array.shape} in {path}, and {leaves[index].shape} "
                    "in params."
                )
            leaves[index] = array
    return models.put_together(jax.tree.unflatten(structure, leaves), graph)


def _locate(
    path: Path, wanted: list[str], needed: list[str], stored: list[str], item: str | None
) -> dict[str, str]:
    """Find the one subtree that has every needed name, and give each name's place in it."""
    # Flax's boxes store their array under "value".
    places = {f"/{name.removesuffix('/value')}": name for name in stored}
    places |= {f"/{name}": name for name in stored}
    roots = {p.removesuffix(f"/{needed[0]}") for p in places if p.endswith(f"/{needed[0]}")}
    roots = {root for root in roots if all(f"{root}/{name}" in places for name in needed)}
    if item is not None:
        roots = {root for root in roots if f"/{item.strip('/')}/" in f"{root}/"}
    else:
        roots = {root for root in roots if not re.search(r"opt_state|optimizer|/[mn]u(/|$)", root)}
    if len(roots) > 1:
        choices = ", ".join(sorted(root.strip("/") or "the top" for root in roots))
        raise ValueError(f"{path} holds the model more than once: {choices}. Name one with item.")
    if not roots:
        missing = [name for name in needed if not any(p.endswith(f"/{name}") for p in places)]
        raise ValueError(
            f"{path} has no {(missing or needed)[0]}{f' under {item}' if item else ''}, which "
            f"params has. It holds {', '.join(stored[:4])}{' and more' * (len(stored) > 4)}."
        )
    (root,) = roots
    return {name: places[f"{root}/{name}"] for name in wanted if f"{root}/{name}" in places}


def _trees(path: Path) -> list[Path]:
    return [file.parent for file in (*path.glob(MARKER), *sorted(path.glob(f"*/{MARKER}")))]


def _contents(folder: Path) -> PyTree:
    return ocp.PyTreeCheckpointHandler().metadata(epath.Path(folder)).tree


def _named(tree: PyTree) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _read(folder: Path, content: PyTree, names: set[str]) -> dict[str, np.ndarray]:
    """As NumPy arrays, so that the devices that they were saved from do not matter."""
    if not names:
        return {}
    item = jax.tree.map_with_path(
        lambda at, _: 0 if _name(at) in names else ocp.PLACEHOLDER, content
    )
    how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), content)
    try:
        read = ocp.PyTreeCheckpointer().restore(folder, args=ocp.args.PyTreeRestore(item, how))
    except Exception as error:
        raise _unreadable(folder, error) from error
    return {name: np.asarray(leaf) for name, leaf in _named(read).items() if name in names}


def _unreadable(path: Path, error: Exception) -> OSError:
    return OSError(f"Orbax cannot read {path}: {str(error).partition(chr(10))[0][:200]}")
