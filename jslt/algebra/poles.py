"""The largest pole of a zeta function, and how poles combine."""

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple


class Pole(NamedTuple):
    """λ and its multiplicity. With no multiplicity, λ is only an upper bound."""

    value: Fraction
    multiplicity: int | None

    def of_power(self, exponent: int) -> "Pole":
        return self._replace(value=self.value / exponent)


def of_sum(poles: Iterable[Pole]) -> Pole:
    """Of non-negative functions in disjoint variables."""
    values, orders = zip(*poles, strict=True)
    return Pole(sum(values, Fraction(0)), None if None in orders else sum(orders) - len(orders) + 1)


def of_product(poles: Iterable[Pole]) -> Pole:
    """Of functions in disjoint variables."""
    value, orders = _lowest(poles)
    return Pole(value, sum(orders) or None)


def of_union(poles: Iterable[Pole]) -> Pole:
    """Of one function over several places."""
    value, orders = _lowest(poles)
    return Pole(value, max(orders, default=None))


def _lowest(poles: Iterable[Pole]) -> tuple[Fraction, list[int]]:
    """The least λ, and its multiplicities if nothing is a mere bound."""
    poles = list(poles)
    least = min(pole.value for pole in poles)
    if not all(pole.multiplicity for pole in poles):
        return least, []
    return least, [order for value, order in poles if value == least and order]
