"""Block Lanczos with a stored basis, which survives a breakdown.

Where products give no new direction, as they soon do on a singular matrix, rounding noise or a
random direction takes its place. That is made orthogonal like any other, so the basis always is.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

Multiply = Callable[[np.ndarray], np.ndarray]  # of a symmetric matrix with each row of a block


class Ritz(NamedTuple):
    """Approximate eigenpairs, largest first. Each value is within its residual of a true one."""

    values: np.ndarray
    coefficients: np.ndarray  # a row for each vector, over the multiplied basis
    residuals: np.ndarray


class Krylov:
    def __init__(
        self,
        multiply: Multiply,
        start: np.ndarray,
        capacity: int,
        rng: np.random.Generator,
        outside: Sequence[np.ndarray] = (),
    ) -> None:
        """The basis stays orthogonal to the orthonormal rows of the blocks `outside`."""
        self.multiply, self.rng, self.outside = multiply, rng, outside
        self.width, dimension = start.shape
        self.rows = np.empty((capacity, dimension), start.dtype)
        self.matrix = np.zeros((capacity, capacity))  # the operator on the basis
        self.size = 0  # of the basis that is multiplied; the next block follows it
        self.recent = 0  # the first vector that the next product can overlap
        self._place(start)

    @property
    def basis(self) -> np.ndarray:
        return self.rows[: self.size]

    @property
    def full(self) -> bool:
        return self.size + 2 * self.width > len(self.rows)

    def grow(self) -> None:
        start, end = self.size, self.size + self.width
        product, near = self.multiply(self.rows[start:end]), self.rows[self.recent : end]
        overlap = product @ near.T
        remainder = product - overlap @ near
        self.matrix[start:end, start:end] = overlap[:, -self.width :]
        self.size, self.recent = end, start
        self.matrix[end : end + self.width, start:end] = self._place(remainder) @ remainder.T

    def ritz(self) -> Ritz:
        values, vectors = np.linalg.eigh(self.matrix[: self.size, : self.size], UPLO="L")
        leak = self.matrix[self.size : self.size + self.width, : self.size] @ vectors
        return Ritz(values[::-1], vectors.T[::-1], np.linalg.norm(leak, axis=0)[::-1])

    def vectors(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients.astype(self.rows.dtype) @ self.basis

    def shrink(self, ritz: Ritz, keep: int) -> None:
        """Restart from the best Ritz vectors and the next block."""
        block = slice(self.size, self.size + self.width)
        leak = self.matrix[block, : self.size] @ ritz.coefficients[:keep].T
        self.rows[:keep] = self.vectors(ritz.coefficients[:keep])
        self.rows[keep : keep + self.width] = self.rows[block]
        self.matrix[:] = 0
        self.matrix[:keep, :keep] = np.diag(ritz.values[:keep])
        self.matrix[keep : keep + self.width, :keep] = leak
        self.size, self.recent = keep, 0

    def _place(self, block: np.ndarray) -> np.ndarray:
        """Put an orthonormal block with the new directions of this one after the basis."""
        block = _orthonormal(block)
        while True:
            lost = 0.0
            for known in filter(len, (*self.outside, self.basis)):
                overlap = block @ known.T
                block -= overlap @ known
                lost += float((overlap**2).sum())
            if lost < 0.5:
                self.rows[self.size : self.size + self.width] = block = _orthonormal(block)
                return block
            noise = self.rng.standard_normal(block.shape, block.dtype)
            block = _orthonormal(block + np.finfo(block.dtype).eps / len(block.T) ** 0.5 * noise)


def _orthonormal(block: np.ndarray) -> np.ndarray:
    if len(block) == 1 and (norm := linalg.norm(block[0], check_finite=False)):
        return block / norm
    return linalg.qr(block.T, mode="economic", check_finite=False)[0].T


def signs(rng: np.random.Generator, count: int, dimension: int, dtype: np.dtype) -> np.ndarray:
    """Rows of random ±1."""
    packed = np.frombuffer(rng.bytes(-(-count * dimension // 8)), np.uint8)
    bits = np.unpackbits(packed, count=count * dimension).reshape(count, dimension)
    return (2 * bits.view(np.int8) - 1).astype(dtype)
