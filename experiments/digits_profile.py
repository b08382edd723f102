"""How does the digits network's LLC depend on the question that is asked?

python experiments/digits_profile.py [--quick] [--out digits-profile.png]
"""

import argparse

import jax

import jslt
from jslt.workflows import digits

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a coarser grid, to 5%% precision")
    parser.add_argument("--out", default="digits-profile.png")
    args = parser.parse_args()

    profile = jslt.llc_profile(
        *digits.problem(),
        key=jax.random.key(0),
        nbeta=[240, 2400] if args.quick else [24, 240, 2400],
        localization=[30, 300, 3000] if args.quick else [10, 30, 100, 300, 1000, 3000],
        precision=0.05 if args.quick else 0.02,
    )
    print(profile)
    profile.plot().savefig(args.out)
