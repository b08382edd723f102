"""How probes move under the local posterior: observables, influence and susceptibilities."""
