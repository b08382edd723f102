"""Sequential Monte Carlo that tunes itself, from a prior through a list of posteriors."""
