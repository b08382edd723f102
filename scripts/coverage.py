"""Tabulate how often value ± 2·stderr holds the answer, from the rows that an exam prints.

    EXAM_COMMAND | python scripts/coverage.py ANSWERS.json

A row reads "MARK CASE VALUE +- STDERR ...", where the mark "flagged" means not reliable.
ANSWERS.json maps each case to [answer, the answer's own standard error].
"""

import json
import math
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

ROW = re.compile(r"(right|flagged|WRONG) +(\S+) +(\S+) \+- (\S+) *exact")


def main() -> None:
    answers = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    runs = defaultdict(list)
    for line in sys.stdin:
        if line.startswith("CRASH"):
            sys.exit(line)
        if row := ROW.match(line):
            mark, case, *numbers = row.groups()
            runs[case].append((mark != "flagged", *map(float, numbers)))

    print("| case | answer | mean estimate | mean stderr | held | reliable |")
    print("| --- " * 6 + "|")
    for case, rows in runs.items():
        answer, doubt = answers[case]
        reliable, values, errors = zip(*rows, strict=True)
        held = sum(
            abs(v - answer) <= 2 * math.hypot(e, doubt) for v, e in zip(values, errors, strict=True)
        )
        print(
            f"| {case} | {answer:.5g}{f' ± {doubt:.2g}' if doubt else ''} "
            f"| {statistics.mean(values):.5g} | {statistics.mean(errors):.2g} "
            f"| {held}/{len(rows)} | {sum(reliable)}/{len(rows)} |"
        )


if __name__ == "__main__":
    main()
