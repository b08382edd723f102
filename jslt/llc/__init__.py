"""The front door for the local learning coefficient."""
