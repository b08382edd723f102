"""One loss per example, for a list of weights. `xp` is torch or jax.numpy."""


def linear_network(xp, weights, x, y):
    for layer in weights:
        x = x @ layer
    return ((x - y) ** 2).sum(1) / 2


def tanh_network(xp, weights, x, y):
    return ((xp.tanh(x @ weights[0]) @ weights[1] - y) / 0.125) ** 2 / 2


def classifier(xp, weights, x, labels):
    """Each framework's own fused operations."""
    if xp.__name__ == "torch":
        layers = xp.nn.functional
        relu, entropy = layers.relu, lambda *pair: layers.cross_entropy(*pair, reduction="none")
    else:
        from jax.nn import relu
        from optax import softmax_cross_entropy_with_integer_labels as entropy
    for index in range(0, len(weights), 2):
        x = (relu(x) if index else x) @ weights[index] + weights[index + 1]
    return entropy(x, labels)
