"""Quadratics with any spectrum, which cost no matrix."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jslt


def rotated(values, w):
    """The Hartley transform is orthogonal, and spreads each eigenvector over all the weights."""
    waves = jnp.fft.fft(w, norm="ortho")
    return (values * (waves.real - waves.imag) ** 2).sum() / 2


def in_each_row(values, w, ones):
    return ones * rotated(values, w)


def with_spectrum(values, rows=None):
    values = np.random.default_rng(0).permutation(np.asarray(values, np.float32))
    loss_fn, data = (in_each_row, np.ones(rows)) if rows else (rotated, None)
    return jslt.hessian(Partial(loss_fn, values), np.zeros(len(values), np.float32), data)


def n_eff(values, z):
    values = np.clip(values, 0, None)
    return (values / (values + np.reshape(z, (-1, 1)))).sum(axis=1).reshape(np.shape(z))


def padded(values, size):
    return np.append(values, np.zeros(size - len(values)))
