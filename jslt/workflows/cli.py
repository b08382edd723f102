"""The `jslt` command."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from jslt.algebra.rlct import rlct
from jslt.estimators.verdict import INTERRUPTED
from jslt.workflows import commands
from jslt.workflows.export import to_json
from jslt.workflows.pictures import plot
from jslt.workflows.plots import figure_path
from jslt.workflows.problems import BUILT_IN

UNRELIABLE, BAD_INPUT, STOPPED = 3, 2, 130  # exit statuses
OWN = ("command", "problem", "seed", "plot", "no_plot", "json", "traceback", "stem")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _rlct(args) if args.command == "rlct" else _measure(args)
    except (ValueError, TypeError, MemoryError, OSError) as error:
        if args.traceback:
            raise
        print(f"jslt: {error}\n(--traceback shows where this arose)", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return STOPPED


def _measure(args: argparse.Namespace) -> int:
    path = None if args.no_plot else figure_path(args.plot or _free_name(args.stem))
    flags = {name: v for name, v in vars(args).items() if name not in OWN and v is not None}
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not spoil JSON
        result = commands.run(
            args.command, args.problem, flags | {"key": jax.random.key(args.seed)}
        )
    if args.json:
        print(json.dumps(to_json(result) | {"plot": path and str(path)}, indent=2), flush=True)
    else:
        print(result, flush=True)
    if path:
        plot(result).savefig(path)
        print(f"Saved a plot to {path}", file=sys.stderr)
    if INTERRUPTED in result.problems:
        return STOPPED
    return 0 if result.reliable else UNRELIABLE


def _rlct(args: argparse.Namespace) -> int:
    found = rlct(args.polynomial, args.at, prior_exponents=args.prior_exponents)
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
    parser.add_argument("--version", action="version", version=f"jslt {version('jslt-jax')}")
    parsers = parser.add_subparsers(dest="command", required=True)

    add = _command(parsers, "llc", "a local learning coefficient", "params", "llc-trace")
    add("--nbeta", type=float, help="default: n / log n")
    add("--precision", type=float, help="relative standard error to stop at (default: 0.01)")
    add(
        "--checkpoints",
        type=Path,
        metavar="DIR",
        help="a curve over a folder of Orbax checkpoints, at a default precision of 0.03",
    )
    add("--item", help="the part of a checkpoint to use, if it holds the model twice")
    _chain_options(add)

    add = _command(parsers, "wbic", "WBIC, global or local", "prior or params", "wbic")
    add("--local", action="store_true", help="around params, even if there is a prior")
    add("--sizes", type=float, nargs="+", metavar="N", help="a curve over these n")
    add("--precision", type=float, help="standard error: 0.075 nats; if local, 0.01 of the LLC")
    _particle_options(add)
    _chain_options(add)

    add = _command(parsers, "free-energy", "the free energy over n or β", "prior", "free-energy")
    add("--sizes", type=float, nargs="+", metavar="N", help="default: a dozen")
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


def _command(parsers: Any, name: str, what: str, second: str, stem: str) -> Any:
    command = parsers.add_parser(
        name,
        help=f"estimate {what}",
        description=f"Estimate {what}, with error bars and a verdict.",
        epilog=f"Exit status: 0 if reliable, {UNRELIABLE} if not, {BAD_INPUT} for bad input.",
    )
    command.set_defaults(stem=stem)
    add = command.add_argument
    add("problem", help=f"{BUILT_IN}, or module:function that returns (loss_fn, {second}, data)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--plot", type=Path, metavar="FILE", help=f"default: {stem}.png, or the next free name")
    add("--no-plot", action="store_true")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: only in a terminal")
    _output_options(add)
    return add


def _output_options(add: Any) -> None:
    add("--json", action="store_true", help="print one JSON object")
    add("--traceback", action="store_true", help="show an error's full traceback")


def _chain_options(add: Any) -> None:
    add("--localization", type=float, help="default: from the problem's scales, and reported")
    add("--mask", action="append", metavar="PATTERN", help="sample only these weights; repeatable")
    add("--max-steps", type=int, help="the most gradients for each chain, tuning included")
    add("--chains", type=int)
    add("--batch-size", type=int)


def _particle_options(add: Any) -> None:
    add("--particles", type=int, help="in each of 16 replicates, at first (default: 128)")
    add("--max-gradients", type=float, help="the most gradients over all particles")
