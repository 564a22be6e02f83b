"""The papers' formulas in float64 NumPy, written without the package's code.

They also take complex input, so `gradient` can differentiate them to machine precision. Taking a
real part stops a gradient.
"""

import jax
import numpy as np


def gradient(function, tree):
    """By the complex step, f'(x) = Im f(x + it) / t, one element at a time."""
    leaves, structure = jax.tree.flatten(tree)
    leaves = [np.array(leaf, np.complex128) for leaf in leaves]
    results = [np.zeros(leaf.shape) for leaf in leaves]
    for leaf, result in zip(leaves, results, strict=True):
        for index in np.ndindex(leaf.shape):
            leaf[index] += 1e-30j
            result[index] = function(structure.unflatten(leaves)).imag * 1e30
            leaf[index] -= 1e-30j
    return structure.unflatten(results)


def log_sum_exp(x):
    top = x.real.max(axis=-1, keepdims=True)
    return top + np.log(np.exp(x - top).sum(axis=-1, keepdims=True))


def log_softmax(x):
    return x - log_sum_exp(x)


def perturbed_log_softmax(hidden, embedding, targets, epsilon, bias):
    is_target = targets[..., None] == np.arange(len(embedding))
    length = np.sqrt((hidden * hidden).sum(axis=-1))
    return log_softmax(hidden @ embedding.T + bias - is_target * (epsilon * length)[..., None])


def cross_entropy(hidden, embedding, targets, epsilon, bias, smoothing=0.0):
    words = len(embedding)
    wanted = (1 - smoothing) * np.eye(words)[targets] + smoothing / words
    return -(wanted * perturbed_log_softmax(hidden, embedding, targets, epsilon, bias)).sum(axis=-1)


def mos_cross_entropy(hidden, prior_logits, embedding, targets, epsilon, bias):
    log_p = -cross_entropy(hidden, embedding, targets[..., None], epsilon, bias)
    return -log_sum_exp(log_softmax(prior_logits) + log_p)[..., 0]


def lstm_layer(weights, inputs, hidden, cell):
    outputs = []
    for x in inputs.swapaxes(0, 1):
        gates = x @ weights["input"] + weights["input_bias"]
        gates = gates + hidden @ weights["recurrent"] + weights["recurrent_bias"]
        i, f, g, o = np.split(gates, 4, axis=1)
        cell = cell / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        hidden = np.tanh(cell) / (1 + np.exp(-o))
        outputs.append(hidden)
    return np.stack(outputs, axis=1)


def language_model_loss(params, inputs, targets, state, alpha=0, activation=0, temporal=0):
    """The mean training loss of AWD-LSTM or MoS, with no dropout."""
    embedding = params["embedding"]
    x = embedding[inputs]
    for index, (hidden, cell) in enumerate(state):
        x = lstm_layer(params[f"layer_{index}"], x, hidden, cell)
    experts, prior_logits = x[:, :, None], np.zeros((*inputs.shape, 1))
    if "prior" in params:
        prior_logits = x @ params["prior"]
        experts = np.tanh(x @ params["latent"] + params["latent_bias"])
        experts = experts.reshape(*prior_logits.shape, -1)
    vectors = embedding[targets][:, :, None].real
    epsilon = alpha * np.linalg.norm(vectors, axis=-1) * ((vectors * experts.real).sum(-1) > 0)
    loss = mos_cross_entropy(
        experts, prior_logits, embedding, targets, epsilon, params["output_bias"]
    ).mean()
    if activation or temporal:
        loss += activation * (x * x).mean() + temporal * ((x[:, 1:] - x[:, :-1]) ** 2).mean()
    return loss


def float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)
