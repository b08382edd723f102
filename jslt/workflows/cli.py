"""The `jslt` command."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jax

from jslt.estimators.verdict import INTERRUPTED
from jslt.llc.estimate import estimate_llc
from jslt.workflows.export import to_json
from jslt.workflows.plots import plot_diagnostics
from jslt.workflows.problems import SETTINGS, load_problem

UNRELIABLE, BAD_INPUT, STOPPED = 3, 2, 130  # exit statuses


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _llc(args)
    except (ValueError, TypeError, MemoryError, OSError) as error:
        if args.traceback:
            raise
        print(f"jslt: {error}\n(--traceback shows where this arose)", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return STOPPED


def _llc(args: argparse.Namespace) -> int:
    plot = None if args.no_plot else _plot_path(args.plot)
    flags = {
        name: value for name, value in vars(args).items() if name in SETTINGS and value is not None
    }
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not spoil JSON
        problem = load_problem(args.problem)
        estimate = estimate_llc(
            **problem | flags, key=jax.random.key(args.seed), progress=args.progress
        )
    if args.json:
        print(json.dumps(to_json(estimate) | {"plot": plot and str(plot)}, indent=2), flush=True)
    else:
        print(estimate, flush=True)
    if plot:
        plot_diagnostics(estimate).savefig(plot)
        print(f"Saved the traces to {plot}", file=sys.stderr)
    if INTERRUPTED in estimate.problems:
        return STOPPED
    return 0 if estimate.reliable else UNRELIABLE


def _plot_path(given: Path | None) -> Path:
    """Check the user's path before the long work, or pick a name that overwrites nothing."""
    if given is None:
        names = (Path(f"llc-trace{f'-{i}' if i > 1 else ''}.png") for i in range(1, sys.maxsize))
        return next(name for name in names if not name.exists())
    if given.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
        raise ValueError(f"--plot must name a .png, .pdf, .svg or .jpg file, not {given}.")
    if not given.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {given.parent}.")
    return given


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jslt", description="Singular learning theory on JAX.")
    parser.add_argument("--version", action="version", version=f"jslt {version('jslt-jax')}")
    llc = parser.add_subparsers(dest="command", required=True).add_parser(
        "llc",
        help="estimate a local learning coefficient",
        description="Estimate a local learning coefficient, with its error bar and verdict.",
        epilog=f"Exit status: 0 if reliable, {UNRELIABLE} if not, {BAD_INPUT} for bad input.",
    )
    add = llc.add_argument
    add(
        "problem",
        help="digits, or module:function where function() returns (loss_fn, params, data)",
    )
    add("--nbeta", type=float, help="default: n / log n")
    add(
        "--localization", type=float, help="default: chosen from the problem's scales, and reported"
    )
    add("--precision", type=float, help="relative standard error to stop at (default: 0.01)")
    add("--max-steps", type=int, help="the most gradients for each chain, tuning included")
    add("--chains", type=int)
    add("--batch-size", type=int)
    add("--seed", type=int, default=0, help="default: 0")
    add("--plot", type=Path, metavar="FILE", help="default: llc-trace.png, or the next free name")
    add("--no-plot", action="store_true")
    add("--json", action="store_true", help="print one JSON object")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: only in a terminal")
    add("--traceback", action="store_true", help="show an error's full traceback")
    return parser
