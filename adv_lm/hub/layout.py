"""Converting a GPT-2's settings and weights between `transformers`' layout and ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from adv_core.errors import UserError
from adv_core.state import Params
from adv_lm.head import UNTIED

HEAD, _EMBEDDING = "lm_head.weight", "wte.weight"

# The settings that change the mathematics, and the values that we support, the default first.
_DESIGN = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_SIZES = {  # their name, and its default
    "model.embedding_size": ("n_embd", 768),
    "model.layers": ("n_layer", 12),
    "model.heads": ("n_head", 12),
    "model.feed_forward": ("n_inner", None),
    "model.context": ("n_positions", 1024),
}
# Our name and theirs, for each tensor that differs in nothing else. {} is a layer's number.
_NAMES = {
    "embedding": _EMBEDDING,
    "positions": "wpe.weight",
    "norm.scale": "ln_f.weight",
    "norm.bias": "ln_f.bias",
    "layer_{}.norm_own.scale": "h.{}.ln_1.weight",
    "layer_{}.norm_own.bias": "h.{}.ln_1.bias",
    "layer_{}.norm_feed_forward.scale": "h.{}.ln_2.weight",
    "layer_{}.norm_feed_forward.bias": "h.{}.ln_2.bias",
    "layer_{}.own.output.kernel": "h.{}.attn.c_proj.weight",
    "layer_{}.own.output.bias": "h.{}.attn.c_proj.bias",
    "layer_{}.expand.kernel": "h.{}.mlp.c_fc.weight",
    "layer_{}.expand.bias": "h.{}.mlp.c_fc.bias",
    "layer_{}.contract.kernel": "h.{}.mlp.c_proj.weight",
    "layer_{}.contract.bias": "h.{}.mlp.c_proj.bias",
}
_PROJECTIONS = ("query", "key", "value")  # which they hold side by side


def our_settings(theirs: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The config keys for the model that a `config.json` describes. Messages call it `name`."""
    kind = theirs.get("model_type")
    if kind != "gpt2":
        raise UserError(
            f"{name} has the architecture {kind!r}. Only GPT-2's is supported (model_type 'gpt2')."
        )
    for key, supported in _DESIGN.items():
        if theirs.get(key, supported[0]) not in supported:
            raise UserError(
                f"{name} departs from GPT-2's architecture: it has {key}={theirs[key]!r}, and only "
                f"{supported[0]!r} is supported."
            )
    sizes = {ours: theirs.get(key, default) for ours, (key, default) in _SIZES.items()}
    for ours, size in sizes.items():
        if not (type(size) is int and size > 0) and size != _SIZES[ours][1]:
            raise UserError(f"The config.json of {name} has {_SIZES[ours][0]}={size!r}.")
    if sizes["model.embedding_size"] % sizes["model.heads"]:
        raise UserError(f"In the config.json of {name}, n_embd is no multiple of n_head.")
    return sizes


def their_settings(ours: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The `config.json` of a model with these config keys."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": vocab_size,
        "tie_word_embeddings": ours["model.tied"],
        **{key: ours[name] for name, (key, _) in _SIZES.items()},
        **{key: supported[0] for key, supported in _DESIGN.items()},
    }


def tie(
    tensors: Mapping[str, np.ndarray], theirs: Mapping[str, Any], name: str
) -> dict[str, np.ndarray]:
    """Returns a file's tensors with `HEAD` only if `transformers` 5 would leave it untied.

    Under a config that ties them, either matrix stands for both, unless both are there and differ.
    """
    tensors = {key.removeprefix("transformer."): x for key, x in tensors.items()}
    if not theirs.get("tie_word_embeddings", True):
        if HEAD not in tensors:
            raise UserError(f"{name} has tie_word_embeddings=False, but no tensor {HEAD!r}.")
    elif HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[HEAD])
        if np.array_equal(tensors[_EMBEDDING], tensors[HEAD]):
            del tensors[HEAD]
    return tensors


def our_params(theirs: Mapping[str, np.ndarray], layers: int) -> Params:
    """Our parameters, in float32, from what `tie` returns. A missing tensor raises `KeyError`.

    The keys' bias is dropped: it adds the same to all of a query's logits, and so changes nothing.
    """
    ours = {name: theirs[their_name] for name, their_name in _names(layers).items()}
    if HEAD in theirs:
        ours[UNTIED] = theirs[HEAD]
    for layer in range(layers):
        for name, their_name in (("kernel", "weight"), ("bias", "bias")):
            parts = np.array_split(theirs[f"h.{layer}.attn.c_attn.{their_name}"], 3, axis=-1)
            for projection, part in zip(_PROJECTIONS, parts, strict=True):
                ours[f"layer_{layer}.own.{projection}.{name}"] = part
        del ours[f"layer_{layer}.own.key.bias"]
    ours = {name: np.ascontiguousarray(x, np.float32) for name, x in ours.items()}
    return traverse_util.unflatten_dict(ours, sep=".")


def their_tensors(params: Params, layers: int) -> dict[str, np.ndarray]:
    """The tensors of a `GPT2LMHeadModel`."""
    ours = traverse_util.flatten_dict(params, sep=".")
    theirs = {their_name: ours[name] for name, their_name in _names(layers).items()}
    for layer in range(layers):
        own = f"layer_{layer}.own"
        ours[f"{own}.key.bias"] = np.zeros_like(ours[f"{own}.query.bias"])
        for name, their_name in (("kernel", "weight"), ("bias", "bias")):
            parts = [ours[f"{own}.{projection}.{name}"] for projection in _PROJECTIONS]
            theirs[f"h.{layer}.attn.c_attn.{their_name}"] = np.concatenate(parts, axis=-1)
    theirs = {f"transformer.{name}": x for name, x in theirs.items()}
    if UNTIED in ours:
        theirs[HEAD] = ours[UNTIED]
    return {name: np.ascontiguousarray(x) for name, x in theirs.items()}


def _names(layers: int) -> dict[str, str]:
    return {
        ours.format(layer): theirs.format(layer)
        for layer in range(layers)
        for ours, theirs in _NAMES.items()
    }
