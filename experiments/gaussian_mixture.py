"""How many normal components does a column of numbers have?"""

import math
import sys

import jax
import numpy as np

import jslt
from jslt.workflows import experiments
from jslt.workflows.columns import read_column
from jslt.zoo.mixtures import gaussian_mixture

FEWEST_VALUES, MOST_VALUES = 5, 100_000


def main():
    parser = experiments.parser(__doc__)
    parser.add_argument("file", help="a CSV file")
    parser.add_argument("--column", help="a heading, or a position from 1")
    parser.add_argument("--decimal", choices=".,", help="the decimal mark, where it is ambiguous")
    parser.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
    parser.add_argument(
        "--components",
        type=int,
        choices=range(1, 21),
        metavar="K",
        help="the most to try (default: 8, or 3 if quick)",
    )
    args = parser.parse_args()
    try:
        values, missing = read_column(
            args.file, args.column, decimal=args.decimal, encoding=args.encoding
        )
        if not FEWEST_VALUES <= len(values) <= MOST_VALUES or np.ptp(values) == 0:
            raise ValueError(
                f"The column needs {FEWEST_VALUES} to {MOST_VALUES:,} numbers, not all equal. It "
                f"has {len(values):,}, from {values.min():g} to {values.max():g}."
            )
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")

    mean, scale = values.mean(), values.std()
    print(f"{len(values):,} values of mean {mean:.6g} and deviation {scale:.6g}; {missing} missing")
    shift = len(values) * math.log(scale)
    print(f"They are standardised. For the file's own units, add {shift:,.2f} nats.")
    values = (values - mean) / scale
    counts = range(1, (args.components or (3 if args.quick else 8)) + 1)
    comparison = jslt.compare(
        {str(count): gaussian_mixture(count, values) for count in counts},
        values,
        key=jax.random.key(args.seed),
        learning_coefficient=lambda i, j: (i + 2 * j - 1) / 2,  # Drton and Plummer's upper bound
        precision=0.3 if args.quick else 0.1,
    )
    print(comparison)
    print("Best:", ", ".join(f"{comparison.best(name)} by {name}" for name in comparison.criteria))
    figure = jslt.plot(comparison)
    figure.axes[0].set(xlabel="components")
    figure.savefig(args.out)
    return 0 if comparison.reliable else 3


if __name__ == "__main__":
    sys.exit(main())
