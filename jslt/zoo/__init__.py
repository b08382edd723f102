"""Models whose learning coefficients are known exactly. See docs/zoo.md."""

from jslt.zoo.known import KnownModel
from jslt.zoo.mixtures import location_mixture
from jslt.zoo.regressions import deep_linear, linear_regression, reduced_rank, tanh_network
from jslt.zoo.superposition import superposition

__all__ = [
    "KnownModel",
    "deep_linear",
    "linear_regression",
    "location_mixture",
    "reduced_rank",
    "superposition",
    "tanh_network",
]
