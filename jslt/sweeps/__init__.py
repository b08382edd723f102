"""Estimators over grids: in this process or on workers, with each cell stored as it ends."""
