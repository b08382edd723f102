"""Curvature as an operator, and what Krylov methods can read from its products."""
