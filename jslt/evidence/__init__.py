"""The front doors for free energies, WBIC and model comparison."""
