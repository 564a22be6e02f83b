"""The settings and tensors of Llama, Mistral and Qwen, under their names in `transformers`."""

from typing import Any

from adv_core.errors import UserError
from adv_lm.head import UNTIED
from adv_lm.hub.layout import HEAD, Family, Settings, check_design, read_sizes
from adv_lm.transformer.rotary import ORIGINAL_POSITIONS, Rotary

# The settings that change the mathematics, and the values that we support, the default first.
_DESIGN = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0.0, None),
    "partial_rotary_factor": (1.0, None),
    "rope_interleaved": (False,),
    "use_sliding_window": (False, None),  # Qwen's, which is for some of the layers
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "auto_map": (None, {}),  # the model's own code
}
_SIZES = {
    "model.embedding_size": "hidden_size",
    "model.layers": "num_hidden_layers",
    "model.heads": "num_attention_heads",
    "model.feed_forward": "intermediate_size",
    "model.context": "max_position_embeddings",
}
_HEADS = {"model.key_value_heads": "num_key_value_heads", "model.options.head_size": "head_dim"}
_SHARED = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
_QWEN = _SHARED | {"vocab_size": 151_936, "num_key_value_heads": 32}
_DEFAULTS = {
    "llama": _SHARED | {"vocab_size": 32_000, "max_position_embeddings": 2048},
    "mistral": _SHARED | {"vocab_size": 32_000, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_FROM_SCRATCH = ("llama", "mistral", "qwen3")  # version 5 gives any qwen2 Qwen's own tokenizer
_QWEN2_BIASES = ("query", "key", "value")
_ATTENTION, _MLP = (*_QWEN2_BIASES, "output"), ("gate", "up", "down")

_NAMES = {
    "embed_tokens.weight": ("embedding",),
    HEAD: (UNTIED,),
    "norm.weight": ("norm.scale",),
    "layers.{}.input_layernorm.weight": ("layer_stack.attention_norm.scale",),
    "layers.{}.self_attn.q_proj.weight": ("layer_stack.query.kernel",),
    "layers.{}.self_attn.k_proj.weight": ("layer_stack.key.kernel",),
    "layers.{}.self_attn.v_proj.weight": ("layer_stack.value.kernel",),
    "layers.{}.self_attn.o_proj.weight": ("layer_stack.output.kernel",),
    "layers.{}.post_attention_layernorm.weight": ("layer_stack.mlp_norm.scale",),
    "layers.{}.mlp.gate_proj.weight": ("layer_stack.gate.kernel",),
    "layers.{}.mlp.up_proj.weight": ("layer_stack.up.kernel",),
    "layers.{}.mlp.down_proj.weight": ("layer_stack.down.kernel",),
    # Only some models have the rest.
    "layers.{}.self_attn.q_norm.weight": ("layer_stack.query_norm.scale",),
    "layers.{}.self_attn.k_norm.weight": ("layer_stack.key_norm.scale",),
    "layers.{}.self_attn.q_proj.bias": ("layer_stack.query.bias",),
    "layers.{}.self_attn.k_proj.bias": ("layer_stack.key.bias",),
    "layers.{}.self_attn.v_proj.bias": ("layer_stack.value.bias",),
    "layers.{}.self_attn.o_proj.bias": ("layer_stack.output.bias",),
    "layers.{}.mlp.gate_proj.bias": ("layer_stack.gate.bias",),
    "layers.{}.mlp.up_proj.bias": ("layer_stack.up.bias",),
    "layers.{}.mlp.down_proj.bias": ("layer_stack.down.bias",),
}


def _our_settings(theirs: Settings, name: str) -> dict[str, Any]:
    check_design(theirs, _DESIGN, name)
    for layer_type in theirs.get("layer_types") or ():
        check_design({"layer_types": layer_type}, {"layer_types": ("full_attention",)}, name)
    ours = read_sizes(theirs, _SIZES, name)
    heads = ours["model.heads"]
    implied = {"num_key_value_heads": heads, "head_dim": ours["model.embedding_size"] // heads}
    ours |= read_sizes({key: theirs.get(key) or x for key, x in implied.items()}, _HEADS, name)
    if heads % ours["model.key_value_heads"] or ours["model.options.head_size"] % 2:
        raise UserError(
            f"In the config.json of {name}, num_attention_heads is no multiple of "
            "num_key_value_heads, or head_dim is odd."
        )
    options = {"norm_epsilon": theirs["rms_norm_eps"], **_features(theirs)}
    ours |= {f"model.options.{key}": value for key, value in options.items()}
    return ours | {f"model.rope.{key}": value for key, value in _rope(theirs, name).items()}


def _features(theirs: Settings) -> dict[str, Any]:
    """Returns the body's options in which the four kinds of model differ."""
    kind = theirs["model_type"]
    biases: tuple[str, ...] = _QWEN2_BIASES if kind == "qwen2" else ()
    if kind in ("llama", "qwen3") and theirs.get("attention_bias"):
        biases += _ATTENTION
    if kind == "llama" and theirs.get("mlp_bias"):
        biases += _MLP
    window = theirs["sliding_window"] if kind == "mistral" else None
    return {"biases": biases, "query_key_norm": kind == "qwen3", "sliding_window": window or 0}


def _rope(theirs: Settings, name: str) -> dict[str, Any]:
    """Returns the rotary settings, from where version 4 or 5 keeps them."""
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    rope = {"rope_theta": theirs["rope_theta"], "rope_type": rope.pop("type", "default")} | rope
    check_design(rope, _DESIGN, name)
    rope.pop("partial_rotary_factor", None)
    if rope["rope_type"] in ("llama3", "yarn"):
        inner = rope.get(ORIGINAL_POSITIONS, theirs["max_position_embeddings"])
        rope[ORIGINAL_POSITIONS] = theirs.get(ORIGINAL_POSITIONS, inner)
    Rotary.checked(rope, name)
    return rope


def _their_settings(ours: Settings, imported: Settings) -> dict[str, Any]:
    options, rope = _section(ours, "model.options."), _section(ours, "model.rope.")
    width, heads = ours["model.embedding_size"], ours["model.heads"]
    biases = set(options.get("biases", ()))
    theirs = {key: ours[name] for name, key in _SIZES.items()} | {
        "intermediate_size": ours["model.feed_forward"] or 4 * width,
        "num_key_value_heads": ours["model.key_value_heads"] or heads,
        "head_dim": options.get("head_size", width // heads),
        "hidden_act": "silu",
        "rms_norm_eps": options.get("norm_epsilon", 1e-5),
        "attention_bias": "output" in biases,
        "mlp_bias": "down" in biases,
        "sliding_window": options.get("sliding_window") or None,
        # Version 5 reads version 4's form.
        "rope_theta": float(rope.pop("rope_theta", Rotary.rope_theta)),
        "rope_scaling": None if rope.get("rope_type", "default") == "default" else rope,
    }
    wanted = biases, options.get("query_key_norm", False), options.get("sliding_window", 0)
    for kind in _FROM_SCRATCH:
        settings: dict[str, Any] = {"model_type": kind} | theirs | dict(imported)
        its_biases, *rest = _features(settings).values()
        if (set(its_biases), *rest) == wanted:
            return settings | {"architectures": [f"{settings['model_type'].title()}ForCausalLM"]}
    raise UserError(f"None of {', '.join(_FROM_SCRATCH)} has all of this run's model.options.")


def _section(settings: Settings, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in settings.items() if key.startswith(prefix)}


LLAMA = Family(
    body="llama",
    defaults=_DEFAULTS,
    our_settings=_our_settings,
    their_settings=_their_settings,
    prefix="model.",
    names=_NAMES,
    transposes=True,
)
