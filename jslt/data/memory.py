"""Refuse work that cannot fit in memory."""

import os

import jax


def require(needed: float, what: str, fix: str, host: bool = False) -> None:
    available = _host_capacity() if host else device_capacity()
    if needed > available:
        raise MemoryError(
            f"{what} would need about {needed / 2**30:,.1f} GiB of memory, and the "
            f"{'host' if host else 'device'} has {available / 2**30:,.1f} GiB. {fix}"
        )


def device_capacity() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or _host_capacity()


def _host_capacity() -> float:
    if hasattr(os, "sysconf"):  # Windows has none
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")
