"""GPT-2 in float64 NumPy, on tensors as `transformers` names them, without the package's code."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from tests.adv_lm.reference import log_softmax
from tests.support import sentences


def hidden(tensors, heads, tokens):
    """[T, D] the last layer's output for one sequence."""
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}

    def dense(name, x):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def norm(name, x):
        x = x - x.mean(axis=1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    future = -1e9 * np.triu(np.ones((len(tokens), len(tokens))), 1)
    x = np.zeros(1) + tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
    for layer in range(sum(name.endswith("ln_1.bias") for name in tensors)):
        parts = np.split(dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)), 3 * heads, 1)
        outputs = [
            np.exp(log_softmax(q @ k.T / np.sqrt(q.shape[1]) + future)) @ v
            for q, k, v in (parts[head::heads] for head in range(heads))
        ]
        x = x + dense(f"h.{layer}.attn.c_proj", np.hstack(outputs))
        y = dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(f"h.{layer}.mlp.c_proj", y)
    return norm("ln_f", x)


def next_token(tensors, heads, tokens):
    """[T, V] the log-probabilities of the token after each."""
    (table,) = (x for name, x in tensors.items() if name.endswith("wte.weight"))
    return log_softmax(hidden(tensors, heads, tokens) @ tensors.get("lm_head.weight", table).T)


def log_probabilities(tensors, heads, tokens):
    """[T − 1] of each token after the first."""
    return next_token(tensors, heads, tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]]


def random_tensors(words, width, layers, positions, scale=0.4):
    """Weights large enough to make every term count."""
    shapes = {"wte.weight": (words, width), "wpe.weight": (positions, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    sizes = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    for layer in range(layers):
        for name, size in (sizes | {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}).items():
            shapes[f"h.{layer}.{name}.weight"] = tuple(n * width for n in size)
            shapes[f"h.{layer}.{name}.bias"] = (size[-1] * width,)
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, scale, shape) for name, shape in shapes.items()}
    is_gain = {name: "ln_" in name and name.endswith("weight") for name in shapes}
    return {name: np.float32(x + is_gain[name]) for name, x in tensors.items()}


def write_model(folder, **settings):
    """A tiny random GPT-2 with a tokenizer, laid out as on the Hub."""
    folder.mkdir(exist_ok=True)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sentences(50), vocab_size=299, show_progress=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.save_model(str(folder))
    sizes = {"vocab_size": 300, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}
    settings = {"model_type": "gpt2", **sizes, **settings}
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = random_tensors(settings["vocab_size"], 8, 2, 32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def read_model(folder):
    """A folder's tensors and its number of heads."""
    heads = json.loads((folder / "config.json").read_bytes())["n_head"]
    return safetensors.numpy.load_file(folder / "model.safetensors"), heads
