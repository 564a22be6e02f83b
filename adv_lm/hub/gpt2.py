"""GPT-2's settings and tensors, under their names in `transformers`."""

from typing import Any

from adv_core.errors import UserError
from adv_lm.head import UNTIED
from adv_lm.hub.layout import HEAD, Family, Settings, check_design, read_sizes

# The settings that change the mathematics, and the values that we support, the default first.
_DESIGN = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_SIZES = {
    "model.embedding_size": "n_embd",
    "model.layers": "n_layer",
    "model.heads": "n_head",
    "model.context": "n_positions",
}
_INNER = {"model.feed_forward": "n_inner"}  # which may be None
_DEFAULTS = {
    "vocab_size": 50_257,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "n_inner": None,
    "tie_word_embeddings": True,
}
_NAMES = {
    "wte.weight": ("embedding",),
    HEAD: (UNTIED,),
    "wpe.weight": ("positions",),
    "ln_f.weight": ("norm.scale",),
    "ln_f.bias": ("norm.bias",),
    "h.{}.ln_1.weight": ("layer_{}.norm_own.scale",),
    "h.{}.ln_1.bias": ("layer_{}.norm_own.bias",),
    "h.{}.attn.c_attn.weight": (
        "layer_{}.own.query.kernel",
        "layer_{}.own.key.kernel",
        "layer_{}.own.value.kernel",
    ),
    # The keys' bias adds the same to all of a query's logits, and so changes nothing.
    "h.{}.attn.c_attn.bias": ("layer_{}.own.query.bias", "", "layer_{}.own.value.bias"),
    "h.{}.attn.c_proj.weight": ("layer_{}.own.output.kernel",),
    "h.{}.attn.c_proj.bias": ("layer_{}.own.output.bias",),
    "h.{}.ln_2.weight": ("layer_{}.norm_feed_forward.scale",),
    "h.{}.ln_2.bias": ("layer_{}.norm_feed_forward.bias",),
    "h.{}.mlp.c_fc.weight": ("layer_{}.expand.kernel",),
    "h.{}.mlp.c_fc.bias": ("layer_{}.expand.bias",),
    "h.{}.mlp.c_proj.weight": ("layer_{}.contract.kernel",),
    "h.{}.mlp.c_proj.bias": ("layer_{}.contract.bias",),
}


def _our_settings(theirs: Settings, name: str) -> dict[str, Any]:
    check_design(theirs, _DESIGN, name)
    sizes = read_sizes(theirs, _SIZES if theirs["n_inner"] is None else _SIZES | _INNER, name)
    if sizes["model.embedding_size"] % sizes["model.heads"]:
        raise UserError(f"In the config.json of {name}, n_embd is no multiple of n_head.")
    return {"model.feed_forward": None} | sizes


def _their_settings(ours: Settings, imported: Settings) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{key: ours[name] for name, key in (_SIZES | _INNER).items()},
        **{key: supported[0] for key, supported in _DESIGN.items()},
    }


GPT2 = Family(
    body="transformer",
    defaults={"gpt2": _DEFAULTS},
    our_settings=_our_settings,
    their_settings=_their_settings,
    prefix="transformer.",
    names=_NAMES,
    transposes=False,
)
