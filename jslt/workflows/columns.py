"""A column of numbers from a CSV file, as people and spreadsheets save them."""

import collections
import csv
import io
import math
import re
from pathlib import Path

import numpy as np

MOST_BYTES = 2**27
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?", re.IGNORECASE)
COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]?$)")  # but not an error, such as #DIV/0!
SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
Row = tuple[int, list[str]]  # the line, and its cells


def read_column(
    path: str | Path,
    column: str | None = None,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> tuple[np.ndarray, int]:
    """The numbers of one column, and how many of its cells were blank or marked as missing.

    `column` is a heading, or a position from 1. It may be left out if only one holds numbers.
    """
    if Path(path).stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {MOST_BYTES // 2**20} MiB.")
    try:
        text = Path(path).read_text(encoding=encoding)
        rows = _rows(text, decimal)
    except (UnicodeError, LookupError, csv.Error) as error:
        raise ValueError(
            f"{path} cannot be read as a CSV file in {encoding}: {error}. Save it as CSV in UTF-8, "
            "or name its --encoding."
        ) from None

    header, rows = _table(rows, path)
    index = _choose(header, rows, column)
    cells = [(line, row[index] if index < len(row) else "") for line, row in rows]
    given = [(line, cell) for line, cell in cells if cell.casefold() not in MISSING]
    for line, row in rows:
        if len(row) > len(header):
            raise ValueError(f"Line {line} has {len(row)} cells, and the table has {len(header)}.")
    if not given:
        raise ValueError(f"The column {header[index]!r} of {path} is empty.")
    mark = decimal or _decimal_mark(given)
    return np.array([_number(line, cell, mark) for line, cell in given]), len(cells) - len(given)


def _rows(text: str, decimal: str | None) -> list[Row]:
    """Split at the separator that most lines have."""
    if "\0" in text:
        raise csv.Error("it has NUL bytes")
    lines = [line for line in text.splitlines() if line.strip()]
    for separator in "\t;|":
        if sum(separator in line for line in lines) > len(lines) / 2:
            return _split(text, separator)
    rows = _split(text, ",")
    first = _first_with_number(rows)
    # Under a lone heading, "1,5" is one number.
    lone = len(rows[first - 1][1]) == 1 if first else decimal == ","
    if lone and all(NUMBER.fullmatch(",".join(row)) for _, row in rows[first:] if len(row) > 1):
        return [(line, [",".join(row)]) for line, row in rows]
    return rows


def _split(text: str, separator: str) -> list[Row]:
    """Without blank lines, # comments, or empty cells at the ends of lines."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    for cells in reader:
        row = [cell.strip() for cell in cells]
        while row and not row[-1]:
            row.pop()
        if row and not COMMENT.match(row[0]):
            rows.append((reader.line_num, row))
    return rows


def _first_with_number(rows: list[Row]) -> int:
    found = (i for i, (_, row) in enumerate(rows) if any(map(NUMBER.fullmatch, row)))
    return next(found, len(rows))


def _table(rows: list[Row], path: str | Path) -> tuple[list[str], list[Row]]:
    """The headings and the rows below them. Titles above and totals below are dropped."""
    if (first := _first_with_number(rows)) == len(rows):
        raise ValueError(f"{path} has no cell that is a plain number.")
    widths = collections.Counter(len(row) for _, row in rows[first:])
    while first and all(_is_a_value(cell, first > 1) for cell in rows[first - 1][1]):
        first -= 1
    while len(rows) > first and SUMMARY.fullmatch(rows[-1][1][0]):
        rows = rows[:-1]
    if first and len(rows[first - 1][1]) >= widths.most_common(1)[0][0]:
        return rows[first - 1][1], rows[first:]
    return [str(i + 1) for i in range(max(widths))], rows[first:]


def _is_a_value(cell: str, has_text_above: bool) -> bool:
    """A spoiled first value must not pass for a heading."""
    spoiled = re.fullmatch(r"[-+]?inf(inity)?|#.*[!?]", cell, re.IGNORECASE)
    return bool(
        cell.casefold() in MISSING or spoiled or (has_text_above and re.search(r"\b\d", cell))
    )


def _choose(header: list[str], rows: list[Row], column: str | None) -> int:
    if column is None:
        counts = collections.Counter(
            i for _, row in rows for i, cell in enumerate(row) if NUMBER.fullmatch(cell)
        )
        # An unnamed first column holds the row numbers of R or pandas.
        found = [i for i in sorted(counts) if i < len(header) and (i or header[0])] or [0]
    else:
        found = [i for i, name in enumerate(header) if name.casefold() == column.strip().casefold()]
        if not found and column.isdecimal() and 0 < int(column) <= len(header):
            found = [int(column) - 1]
    if len(found) != 1:
        listed = ", ".join(repr(header[i]) for i in found or range(len(header)))
        raise ValueError(f"Choose one column with --column, by heading or position: {listed}.")
    return found[0]


def _decimal_mark(cells: list[tuple[int, str]]) -> str:
    """A comma, if some cell can be read no other way. "1,234" alone is ambiguous."""
    commas = [(line, cell) for line, cell in cells if "," in cell and NUMBER.fullmatch(cell)]
    if any(_parse(cell, ".") is None for _, cell in commas):
        return ","
    if commas and all(_parse(cell, ",") is not None for _, cell in cells):
        line, cell = commas[0]
        raise ValueError(
            f"In {cell!r} on line {line}, the comma may mark decimals or thousands. Give the "
            "decimal mark with --decimal."
        )
    return "."


def _parse(cell: str, mark: str) -> float | None:
    groups = rf"[{'.' if mark == ',' else ','}'’\s]"
    whole = rf"(\d*|[1-9]\d{{0,2}}({groups}\d{{3}})+)"
    if not (
        NUMBER.fullmatch(cell)
        and re.fullmatch(rf"[-+−]?{whole}([{mark}]\d*)?(e[-+]?\d+)?", cell, re.I)
    ):
        return None
    return float(re.sub(groups, "", cell).replace(mark, ".").replace("−", "-"))


def _number(line: int, cell: str, mark: str) -> float:
    if (value := _parse(cell, mark)) is None or not math.isfinite(value):
        raise ValueError(f"Line {line} has {cell[:40]!r}, which is not a finite number.")
    return value
