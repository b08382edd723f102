"""The `jslt` command. It imports JAX only once the arguments are read, so help comes at once."""

import argparse
import atexit
import contextlib
import gc
import importlib
import json
import os
import platform
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

import jslt
from jslt.cli.problems import BUILT_IN

UNRELIABLE, BAD_INPUT, STOPPED = 3, 2, 130  # exit statuses
OWN = ("command", "problem", "seed", "plot", "no_plot", "json", "traceback", "stem", "save")
CACHE_BYTES = 2**28


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if "jax" not in sys.modules:
        _keep_compiled_code()
        _start_sooner()
    try:
        return _rlct(args) if args.command == "rlct" else _run(args)
    except (ValueError, TypeError, MemoryError, OSError) as error:
        if args.traceback:
            raise
        print(f"jslt: {error}\n(--traceback shows where this arose)", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return STOPPED


def _keep_compiled_code() -> None:
    """JAX reads these on import, in workers too. Hosts that share a home may differ in CPU."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    cache = platformdirs.user_cache_path("jslt") / platform.node()
    with contextlib.suppress(OSError):  # a home that is read-only just has no cache
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # programs may embed a user's data
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _start_sooner() -> None:
    """Imports and tracing make many objects and little garbage. See also `runtime/programs.py`."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=2 " + os.getenv("XLA_FLAGS", "")


def _run(args: argparse.Namespace) -> int:
    from jslt.cli import output
    from jslt.plots.figures import figure_path

    figure = None if args.no_plot else figure_path(args.plot or _free_name(args.stem))
    if (path := getattr(args, "save", None)) and (path.exists() or not path.parent.is_dir()):
        raise ValueError(f"--save needs a new file in a folder that exists, and {path} is not one.")
    if figure:  # while XLA compiles
        threading.Thread(target=importlib.import_module, args=["matplotlib.figure"]).start()
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not spoil JSON
        result = _result(args)
    try:
        if path:
            jslt.save(result, path)
    finally:
        output.present(result, args.json, figure)
    if output.is_cut_short(result) and args.command != "show":
        return STOPPED
    return 0 if output.is_reliable(result) else UNRELIABLE


def _result(args: argparse.Namespace) -> Any:
    if args.command == "show":
        return jslt.load(args.path)
    from jslt.cli import commands

    if args.command == "sweep":
        return commands.sweep(args.config, args.workers, args.scheduler, args.progress)
    flags = {name: v for name, v in vars(args).items() if name not in OWN and v is not None}
    if args.command == "heads":
        from jslt.cli import heads

        return heads.measure(seed=args.seed, **flags)
    return commands.measure(args.command, args.problem, args.seed, flags)


def _rlct(args: argparse.Namespace) -> int:
    found = jslt.rlct(args.polynomial, args.at, prior_exponents=args.prior_exponents)
    fields = vars(found) | {"value": str(found.value), "exact": found.exact}
    print(json.dumps(fields, indent=2) if args.json else found)
    return 0 if found.exact else UNRELIABLE


def _assignments(text: str) -> dict[str, str]:
    pairs = [[side.strip() for side in part.split("=")] for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"give each variable once, as in x=0,y=1/2, not {text!r}")
    return dict(pairs)


def _free_name(stem: str) -> Path:
    names = (Path(f"{stem}{f'-{i}' if i > 1 else ''}.png") for i in range(1, sys.maxsize))
    return next(name for name in names if not name.exists())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jslt", description="Singular learning theory on JAX.")
    parser.add_argument("--version", action="version", version=f"jslt {jslt.__version__}")
    parsers = parser.add_subparsers(dest="command", required=True)

    add = _command(parsers, "llc", "a local learning coefficient", "params", "llc-trace")
    add("--nbeta", type=float, help="default: n / log n")
    add("--precision", type=float, help="relative standard error to stop at (default: 0.01)")
    add(
        "--checkpoints",  # no Path, which would fold the slashes of gs://
        metavar="DIR",
        help="a curve over a folder of checkpoints, at a default precision of 0.03",
    )
    add("--item", help="the part of a checkpoint to use, if it holds the model twice")
    _chain_options(add)

    add = _reporting(
        parsers, "heads", "estimate the LLCs of a language model and its heads", "heads"
    )
    add("model", help="a causal language model: its Hugging Face name, or a folder")
    add("text", type=Path, help="a text file, of which the start is used")
    add("--revision", help="such as step3000")
    add("--encoding", default="utf-8", help="default: utf-8")
    add("--rows", type=int, default=256, help="the most rows (default: 256)")
    add("--context", type=int, default=64, help="tokens in a row (default: 64)")
    add("--only", nargs="+", metavar="PART", help='heads such as 2.0, "heads" or "model"')
    add("--folder", type=Path, help="keeps the runs and result.nc (default: heads-MODEL-TEXT)")
    add("--nbeta", type=float, help="default: n / log n, for n rows")
    add("--precision", type=float, default=0.05, help="relative standard error (default: 0.05)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: only in a terminal")
    _chain_options(add, labels="own", masks=False)

    add = _command(parsers, "wbic", "WBIC, global or local", "prior or params", "wbic")
    add("--local", action="store_true", help="around params, even if there is a prior")
    add("--sizes", type=float, nargs="+", metavar="N", help="a curve over these n")
    add(
        "--precision",
        type=float,
        help="standard error: √(log n) / 10 nats; if local, 0.01 of the LLC",
    )
    _particle_options(add)
    _chain_options(add)

    add = _command(parsers, "free-energy", "the free energy over n or β", "prior", "free-energy")
    add("--sizes", type=float, nargs="+", metavar="N", help="default: a dozen")
    add("--draws", type=int, help="posterior draws to keep in the result, for --save")
    add("--beta", type=float, help="default: 1")
    add("--betas", type=float, nargs="+", metavar="β", help="a curve over β, on all rows")
    add("--precision", type=float, help="standard error to stop at (default: 0.05 nats)")
    _particle_options(add)

    add = _command(parsers, "dimension", "the dimensions in use", "params", "dimension")
    add("--z", type=float, nargs="+", help="N_eff alone, at these z; default: the full report")
    add("--nbeta", type=float, help="default: n / log n")
    add("--precision", type=float, help="relative error of the LLC (0.01), or with --z (0.005)")
    add("--tolerance", type=float, help="of the rank, as a share of the largest eigenvalue")
    add("--max-products", type=float, help="the most Hessian products for each count")
    _chain_options(add)

    add = _reporting(parsers, "sweep", "run estimators over a grid, and resume it", "sweep")
    add("config", type=Path, metavar="CONFIG.toml", help="see docs/sweeps.md")
    add("--workers", type=int, help="local processes (default: one for two cores, if it is small)")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: only in a terminal")

    add = _reporting(parsers, "show", "print and plot stored results", "results")
    add("path", type=Path, help="a result's file, or a sweep's folder")

    add = parsers.add_parser(
        "rlct",
        help="find the exact threshold of a polynomial",
        description="Find the real log canonical threshold of a non-negative polynomial.",
        epilog=f"Exit status: 0 if exact, {UNRELIABLE} for a bound, {BAD_INPUT} for bad input.",
    ).add_argument
    add("polynomial", help='such as "x**2*y**4"')
    add(
        "--at",
        type=_assignments,
        action="append",
        metavar="x=0,y=1",
        help="repeat for several (default: all roots of one variable, else the origin)",
    )
    add("--prior-exponents", type=_assignments, metavar="x=1", help="h of a prior |x|^h")
    _output_options(add)
    return parser


def _reporting(parsers: Any, name: str, what: str, stem: str) -> Any:
    command = parsers.add_parser(
        name,
        help=what,
        description=f"{what[0].upper()}{what[1:]}, with error bars and verdicts.",
        epilog=f"Exit status: 0 if reliable, {UNRELIABLE} if not, {BAD_INPUT} for bad input.",
    )
    command.set_defaults(stem=stem)
    add = command.add_argument
    add("--plot", type=Path, metavar="FILE", help=f"default: {stem}.png, or the next free name")
    add("--no-plot", action="store_true")
    add("--save", type=Path, metavar="FILE", help="write the result to a new netCDF file")
    _output_options(add)
    return add


def _command(parsers: Any, name: str, what: str, second: str, stem: str) -> Any:
    add = _reporting(parsers, name, f"estimate {what}", stem)
    add("problem", help=f"{BUILT_IN}, or module:function that returns (loss_fn, {second}, data)")
    add("--seed", type=int, default=0, help="default: 0")
    resume = "keep the run in this file, and go on from it"
    add("--resume", dest="checkpoint", type=Path, metavar="FILE", help=resume)
    add("--progress", action=argparse.BooleanOptionalAction, help="default: only in a terminal")
    return add


def _output_options(add: Any) -> None:
    add("--json", action="store_true", help="print one JSON object")
    add("--traceback", action="store_true", help="show an error's full traceback")


def _chain_options(add: Any, labels: str | None = None, masks: bool = True) -> None:
    add("--radius", type=float, help="the hold, relative to each leaf; by default, a level or 1/16")
    add("--localization", type=float, help="one γ for all weights, in place of --radius")
    add(
        "--labels",
        choices=["data", "own"],
        default=labels,
        help=f"own: the model's own predictions (default: {labels or 'data'})",
    )
    if masks:
        add(
            "--mask",
            action="append",
            metavar="PATTERN",
            help="sample only these weights; repeatable",
        )
    add("--max-steps", type=int, help="the most gradients for each chain, tuning included")
    add("--chains", type=int)
    add("--batch-size", type=int)


def _particle_options(add: Any) -> None:
    add("--particles", type=int, help="in each of 16 replicates, at first (on a CPU: 128)")
    add("--max-gradients", type=float, help="the most gradients over all particles")
