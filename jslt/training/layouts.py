"""Find the steps in a folder of checkpoints, and the model in one of them, whatever saved it."""

import re
from collections.abc import Mapping
from typing import Any

from jslt.interop.pytorch import STEP

OPTIMIZER = "opt_state|optimizer"


def by_step[Place](places: Mapping[str, Place]) -> dict[int, Place]:
    """In order, from names that hold a number: the one after "step", or else the last."""
    names: dict[int, str] = {}
    prefixes: dict[str, str] = {}
    for name in places:
        named: Any = re.search(f"(){STEP}", name) or re.fullmatch(r"(.*?)(\d+)\D*", name)
        if (step := int(named[2])) in names:
            raise ValueError(f"{names[step]} and {name} are both step {step}.")
        names[step] = prefixes[named[1]] = name
    if len(prefixes) > 1 and re.search(r"\d", "".join(prefixes)):
        raise ValueError(
            f"The last number may not be the step in {', '.join(list(prefixes.values())[:4])}. "
            "Give the checkpoints of one run a folder, and names that differ only in the step."
        )
    return {step: places[names[step]] for step in sorted(names)}


def locate[Stored](
    path: Any, needed: list[str], stored: dict[str, Stored], item: str | None
) -> dict[str, Stored]:
    """The one subtree that has every needed name, without any copy of the model inside it."""
    # Flax's boxes store their array under "value".
    places = {f"/{name.removesuffix('/value')}": array for name, array in stored.items()}
    places |= {f"/{name}": array for name, array in stored.items()}
    if needed == [""]:  # params is one array, which has no name
        places = {f"/{name}/": array for name, array in stored.items()}
    copies = {p.removesuffix(f"/{needed[0]}") for p in places if p.endswith(f"/{needed[0]}")}
    copies = {root for root in copies if all(f"{root}/{name}" in places for name in needed)}
    if item is not None:
        roots = {root for root in copies if f"/{item.strip('/')}/" in f"{root}/"}
    else:
        roots = {root for root in copies if not re.search(rf"{OPTIMIZER}|/[mn]u(/|$)", root)}
    if len(roots) > 1:
        choices = ", ".join(sorted(root.strip("/") or "the top" for root in roots))
        raise ValueError(f"{path} holds the model more than once: {choices}. Name one with item.")
    if not roots:
        missing = [name for name in needed if not any(p.endswith(f"/{name}") for p in places)]
        raise ValueError(
            f"{path} has no {(missing or needed)[0]}{f' under {item}' if item else ''}, which "
            f"params has. It holds {some(list(stored))}."
        )
    (root,) = roots
    inner = tuple(f"{copy}/" for copy in copies if copy.startswith(f"{root}/"))
    return {
        place.removeprefix(f"{root}/"): array
        for place, array in places.items()
        if place.startswith(f"{root}/") and not place.startswith(inner)
    }


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + " and more" * (len(names) > 4)
