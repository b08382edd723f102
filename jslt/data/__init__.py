"""Trees, random bits, batches and the checks on what users pass in."""
