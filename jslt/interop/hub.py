"""Read weights that PyTorch or Hugging Face saved. No file's code is ever run."""

import contextlib
import dataclasses
import json
import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from jslt.interop.export import first_line
from jslt.interop.pytorch import STEP

# The files of each way to store a model, in the order of preference.
FORMATS = (
    r"model\.safetensors",
    r"model(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)",
    r"pytorch_model\.bin",
    r"pytorch_model(-\d+-of-\d+\.bin|\.bin\.index\.json)",
)


@dataclasses.dataclass(frozen=True)
class Revision:
    """The files that hold a revision's own weights."""

    model: str
    name: str
    commit: str
    files: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.model} at {self.name}"

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """With no other weights, which transformers might prefer."""
        import huggingface_hub as hub

        with tempfile.TemporaryDirectory() as folder:
            for name in ("config.json", *self.files):
                with _reading(self):
                    file = hub.hf_hub_download(self.model, name, revision=self.commit)
                Path(folder, name).symlink_to(file)
            yield Path(folder)


def revisions(model: str, names: Sequence[str]) -> list[Revision]:
    """Branches of some models hold a copy of main's weights, beside their own or in their place."""
    with _reading(model):
        listed = {name: _formats(model, name) for name in dict.fromkeys(["main", *names])}

    def own(name: str) -> Revision:
        commit, formats = listed[name]
        others = {k: x[1].values() for k, x in listed.items() if x[0] != commit and name != "main"}
        copies = {
            files: [k for k, sums in others.items() if own in sums]
            for files, own in formats.items()
        }
        if not formats:
            raise ValueError(f"{model} has no PyTorch weights at {name}.")
        files = min(copies, key=lambda files: bool(copies[files]))
        # The last step of a run is main.
        if "main" in copies[files] and not _is_last(model, name):
            raise ValueError(f"The weights of {model} at {name} are a copy of those of main.")
        if "main" not in copies[files] and copies[files]:
            raise ValueError(
                f"{model} has the same weights at {name} and {copies[files][0]}. Leave one out."
            )
        return Revision(model, name, commit, files)

    return list(map(own, names))


def _formats(model: str, revision: str) -> tuple[str, dict[tuple[str, ...], list[Any]]]:
    """The commit, and the files of each format with the checksums of their contents."""
    import huggingface_hub as hub

    info: Any = hub.model_info(model, revision=revision)

    def checksum(name: str) -> Any:
        return hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=info.sha)).etag

    names = sorted(file.rfilename for file in info.siblings)
    formats = [tuple(x for x in names if re.fullmatch(pattern, x)) for pattern in FORMATS]
    weights = {files: [x for x in files if not x.endswith(".json")] for files in formats}
    return info.sha, {files: list(map(checksum, own)) for files, own in weights.items() if own}


def _is_last(model: str, revision: str) -> bool:
    """Whether no branch or tag has a later step. One that names no step is taken at its word."""
    import huggingface_hub as hub

    def step(name: str) -> int:
        return int(found[1]) if (found := re.search(STEP, name)) else -1

    if step(revision) < 0:
        return True
    with _reading(model):
        refs = hub.list_repo_refs(model)
    return step(revision) >= max(step(ref.name) for ref in [*refs.branches, *refs.tags])


def language_model(name: str, revision: str | None) -> tuple[Any, Any]:
    """A causal one from the hub or a folder, and its tokenizer."""
    import transformers

    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, which has no revisions.")
    source = revisions(name, [revision])[0] if revision else name
    model = pretrained(source, transformers.AutoModelForCausalLM)
    with _reading(f"the tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    return model, tokenizer


def pretrained(source: Revision | Path | str, kind: Any = None) -> Any:
    """By default, as the class that its configuration names."""
    import transformers

    opened: Any = (
        source.folder() if isinstance(source, Revision) else contextlib.nullcontext(source)
    )
    with opened as place, _reading(source):
        if kind is None:
            config = json.loads(Path(place, "config.json").read_bytes())
            kind = getattr(transformers, config["architectures"][0])
        model, loading = kind.from_pretrained(
            place,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := loading["missing_keys"]:  # transformers would draw them at random
        raise ValueError(f"{source} has no {min(missing)}, which a {type(model).__name__} needs.")
    return model


def state_dict(file: Path) -> dict[str, torch.Tensor]:
    """All its tensors, by their keys joined with dots."""
    with _reading(file):
        if file.suffix != ".safetensors":
            return dict(_tensors(torch.load(file, map_location="cpu", weights_only=True), ""))
        import safetensors

        with safetensors.safe_open(file, "pt") as opened:
            found = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            tied = opened.metadata() or {}  # which names the one that it kept
        return {name: found[kept] for name, kept in tied.items() if kept in found} | found


def _tensors(node: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(node, torch.Tensor):
        yield name[1:], node
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _tensors(child, f"{name}.{key}")


@contextlib.contextmanager
def _reading(source: Any) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise ValueError(
            f"{source} is damaged, or holds Python objects, which could run code as they load. "
            "Save module.state_dict(), with nothing beside it but tensors, numbers and text."
        ) from None
    except Exception as error:  # the libraries raise many kinds
        raise OSError(f"Cannot read {source}: {first_line(error)}") from error
