"""The scan loop that every sampler runs in, and measurements at a chain's position."""
