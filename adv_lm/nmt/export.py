"""Writing a translator as a folder for CTranslate2, with its SentencePiece model."""

import functools
import itertools
import sys
import unicodedata
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from adv_core.data.text import normalise
from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.state import Params
from adv_lm.nmt.model import Transformer
from adv_lm.tokenizers.subwords import Subwords, plain_spaces, tidy
from adv_lm.transformer.layers import sinusoids

_MIN_POSITIONS = 1024  # CTranslate2 cuts a source there, unless it is told otherwise
_BANNED = -1e4  # a logit's bias; finite in float16 too


def describe(model: Transformer, params: Params, subwords: Subwords, max_length: int) -> Any:
    """Returns CTranslate2's specification of a model, whose `save` writes it into a folder."""
    try:
        from ctranslate2.specs import TransformerSpec
    except ImportError:
        raise UserError(
            "--format=ctranslate2 needs that library: `pip install ctranslate2`, or install "
            "advtext with its extra, `pip install -e '.[ctranslate2]'`."
        ) from None
    ours, params = model.spec, hosts.fetch(params)
    spec = TransformerSpec.from_config(ours.layers, ours.heads, pre_norm=ours.pre_norm)
    positions = jnp.arange(max(_MIN_POSITIONS, 2 * max_length))
    for name, stack in {"encoder": spec.encoder, "decoder": spec.decoder}.items():
        stack.position_encodings.encodings = np.asarray(sinusoids(positions, ours.width))
        if ours.pre_norm:
            _set_norm(stack.layer_norm, params[f"{name}_norm"])
        for index, layer in enumerate(stack.layer):
            _set_layer(layer, params[f"{name}_{index}"])
    spec.encoder.embeddings[0].weight = params["embedding"]
    spec.decoder.embeddings.weight = params["embedding"]
    spec.decoder.projection.weight = params["embedding"]
    spec.decoder.projection.bias = np.where(subwords.is_writable, 0, _BANNED).astype(np.float32)
    spec.register_source_vocabulary(list(subwords))
    spec.register_target_vocabulary(list(subwords))
    spec.config.add_source_eos = True
    spec.validate()
    spec.optimize()  # which stores equal arrays once
    return spec


def write_subwords(folder: Path, subwords: Subwords) -> None:
    """Writes `subwords.model`, with rules that treat a source and a translation as we do.

    A run's own file leaves Unicode's NFC, white space and any lower case to our Python.
    """
    texts = _changed_texts()
    encoded = subwords.encode([plain_spaces(normalise(text)) for text in texts])
    reading = {text: subwords.decode(ids) or " " for text, ids in zip(texts, encoded, strict=True)}
    writing = {text: tidy(f"a{text}a")[1:-1] for text in texts if text.isspace()}
    model = ModelProto.FromString(subwords.model)
    model.normalizer_spec.ParseFromString(_normaliser(reading, marks_words=True))
    model.denormalizer_spec.ParseFromString(_normaliser(writing, marks_words=False))
    (folder / "subwords.model").write_bytes(model.SerializeToString())


def _normaliser(replacements: dict[str, str], marks_words: bool) -> bytes:
    """Returns SentencePiece's rules to make these replacements, and then drop extra spaces."""
    sentencepiece.set_min_log_level(2)  # errors only, as when the subwords were learned
    return sentencepiece.SentencePieceNormalizer(
        norm_map=[(old, new) for old, new in replacements.items() if old != new],
        add_dummy_prefix=marks_words,
        escape_whitespaces=marks_words,
        remove_extra_whitespaces=True,
    ).serialized_normalizer_spec()


@functools.cache
def _changed_texts() -> list[str]:
    """Returns the characters that preparing a text may change, in each of their spellings."""
    texts = {"i\u0307", "I\u0307"}  # see `subwords.lower`
    for character in map(chr, range(sys.maxunicode + 1)):
        parts = unicodedata.normalize("NFD", character)
        if character.isspace() or character != character.lower() or character != parts:
            texts.add(character)
            for marks in itertools.permutations(parts[1:]):
                spelling = parts[0] + "".join(marks)
                texts.update(normalise(spelling[:n]) + spelling[n:] for n in range(len(spelling)))
    return sorted(texts)


def _set_layer(layer: Any, block: Params) -> None:
    own = block["own"]
    _set_linear(layer.self_attention.linear[0], own["query"], own["key"], own["value"])
    _set_linear(layer.self_attention.linear[1], own["output"])
    _set_norm(layer.self_attention.layer_norm, block["norm_own"])
    if "source" in block:
        source = block["source"]
        _set_linear(layer.attention.linear[0], source["query"])
        _set_linear(layer.attention.linear[1], source["key"], source["value"])
        _set_linear(layer.attention.linear[2], source["output"])
        _set_norm(layer.attention.layer_norm, block["norm_source"])
    _set_linear(layer.ffn.linear_0, block["expand"])
    _set_linear(layer.ffn.linear_1, block["contract"])
    _set_norm(layer.ffn.layer_norm, block["norm_feed_forward"])


def _set_linear(linear: Any, *parts: Params) -> None:
    """Fuses dense layers of one input. A key's has no bias."""
    linear.weight = np.concatenate([part["kernel"].T for part in parts])
    biases = [part.get("bias", np.zeros_like(part["kernel"][0])) for part in parts]
    linear.bias = np.concatenate(biases)


def _set_norm(norm: Any, weights: Params) -> None:
    norm.gamma, norm.beta = weights["scale"], weights["bias"]
