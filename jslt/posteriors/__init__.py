"""Pure log densities and their minibatch gradients."""
