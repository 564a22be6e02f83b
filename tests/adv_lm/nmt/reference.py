"""The Transformer on one sentence pair, in NumPy, written without the package's code."""

import numpy as np

from tests.adv_lm.reference import cross_entropy, log_softmax

BOS = 2


def dense(weights, x):
    return x @ weights["kernel"] + weights.get("bias", 0)


def layer_norm(weights, x):
    x = x - x.mean(axis=1, keepdims=True)
    return (
        x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * weights["scale"] + weights["bias"]
    )


def attention(weights, x, memory, heads, causal):
    inputs = {"query": x, "key": memory, "value": memory}
    parts = [np.split(dense(weights[name], y), heads, axis=1) for name, y in inputs.items()]
    outputs = []
    for q, k, v in zip(*parts, strict=True):
        logits = q @ k.T / np.sqrt(q.shape[1]) - 1e9 * causal * np.triu(
            np.ones((len(q), len(k))), 1
        )
        outputs.append(np.exp(log_softmax(logits)) @ v)
    return dense(weights["output"], np.hstack(outputs))


def layer(weights, x, memory, spec):
    def feed_forward(y):
        y = dense(weights["expand"], y)
        return dense(weights["contract"], np.where(y.real > 0, y, 0))

    parts = {"own": lambda y: attention(weights["own"], y, y, spec.heads, memory is not None)}
    if memory is not None:
        parts["source"] = lambda y: attention(weights["source"], y, memory, spec.heads, False)
    for name, part in (parts | {"feed_forward": feed_forward}).items():
        norm = weights[f"norm_{name}"]
        x = x + part(layer_norm(norm, x)) if spec.pre_norm else layer_norm(norm, x + part(x))
    return x


def stack(params, side, tokens, memory, spec):
    angles = np.outer(range(len(tokens)), 1e4 ** -(np.arange(spec.width // 2) * 2 / spec.width))
    x = params["embedding"][tokens] * spec.width**0.5 + np.hstack([np.sin(angles), np.cos(angles)])
    for index in range(spec.layers):
        x = layer(params[f"{side}_{index}"], x, memory, spec)
    return layer_norm(params[f"{side}_norm"], x) if spec.pre_norm else x


def hidden(params, source, target, spec):
    memory = stack(params, "encoder", list(source), None, spec)
    return stack(params, "decoder", [BOS, *target[:-1]], memory, spec)


def loss(params, source, target, spec, alpha=0.0, smoothing=0.0):
    h, vectors = hidden(params, source, target, spec), params["embedding"][list(target)].real
    epsilon = alpha * np.linalg.norm(vectors, axis=1) * ((vectors * h.real).sum(axis=1) > 0)
    return cross_entropy(h, params["embedding"], np.array(target), epsilon, 0, smoothing).sum()
