"""How many dimensions a minimum has: by its curvature, its posterior and its volume."""
