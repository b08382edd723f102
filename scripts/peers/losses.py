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


def transformer(xp, weights, tokens, labels):
    """That of experiments/induction_heads.py, with its weights in a list."""
    if xp.__name__ == "torch":
        softmax, log_softmax = xp.softmax, xp.log_softmax
    else:
        from jax.nn import log_softmax, softmax

    def standardize(x):
        x = x - x.mean(-1)[..., None]
        return x / xp.sqrt((x * x).mean(-1)[..., None] + 1e-5)

    *layers, out, embedding = weights
    x, lag = embedding[tokens], xp.arange(tokens.shape[1])[:, None] - xp.arange(tokens.shape[1])
    for by_distance, read, write in zip(layers[::3], layers[1::3], layers[2::3], strict=True):
        query, key, value = xp.einsum("btd,hkde->kbhte", standardize(x), read)
        scores = query @ key.mT / read.shape[-1] ** 0.5 + 4 * by_distance[:, abs(lag)]
        pattern = softmax(xp.where(lag >= 0, scores, -1e9), -1)
        x = x + xp.einsum("bhte,hed->btd", pattern @ value, write)
    chosen = labels[..., None] == xp.arange(out.shape[1])
    return -(chosen * log_softmax(standardize(x) @ out, -1)).sum(-1).mean(1)
