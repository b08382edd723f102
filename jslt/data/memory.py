"""Refuse work that cannot fit in the device's memory."""

import os

import jax


def require(needed: float, what: str, fix: str) -> None:
    available = _capacity()
    if needed > available:
        raise MemoryError(
            f"{what} would need about {needed / 2**30:,.1f} GiB of memory, and the device has "
            f"{available / 2**30:,.1f} GiB. {fix}"
        )


def _capacity() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if hasattr(os, "sysconf"):  # Windows has none
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")
