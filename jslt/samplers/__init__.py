"""Markov kernels behind one protocol. No other package calls a blackjax kernel."""
