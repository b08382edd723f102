"""Exact real log canonical thresholds of polynomials. Only `rlct` loads SymPy."""
