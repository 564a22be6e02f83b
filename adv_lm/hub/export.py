"""Writing a run's model as a folder that `transformers` loads, or its adapters for `peft`."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict
from tokenizers import Tokenizer

from adv_core.config import flatten
from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import write_json
from adv_lm.hub import tokenizer_files
from adv_lm.hub.source import FAMILIES, GENERATION, SETTINGS, WEIGHTS
from adv_lm.hub.tokenizer_files import OTHER_SPECIAL, ROLES, Extras
from adv_lm.lora import ADAPTERS, Lora
from adv_lm.tokenizers import byte_pairs

_TOKENIZER = {
    # The general class reads the tokenizer's file as it is. GPT-2's would impose its own splitting.
    "tokenizer_class": "PreTrainedTokenizerFast",
    # Version 4 would also return `token_type_ids`, whose embeddings GPT-2 adds to its input.
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
}
_FAMILIES = {family.body: family for family in FAMILIES}
_PAD, _BYTE_FF = "<|pad|>", "ÿ"


def check_exportable(config: ConfigDict) -> None:
    """Refuses a model that no format of `transformers` can hold."""
    for key, wanted, holds in (
        ("model.body", " or ".join(_FAMILIES), config.model.body in _FAMILIES),
        ("model.experts", "1", config.model.experts == 1),
        ("data.tokenizer", "subwords or bytes", config.data.tokenizer != "words"),
    ):
        if not holds:
            raise UserError(
                f"An export for `transformers` needs {key}={wanted}. This run has {config[key]}."
            )


def write_model(
    folder: Path,
    config: ConfigDict,
    params: Params,
    tokenizer: byte_pairs.BytePairs,
    extras: Extras | None = None,
) -> None:
    """Writes the settings, the tokenizer and the weights, with any adapters merged."""
    extras, family = extras or Extras({}, []), _FAMILIES[config.model.body]
    settings = family.their_settings(flatten(config), extras.model or {})
    settings |= {"vocab_size": len(tokenizer), "tie_word_embeddings": config.model.tied}
    context = settings.get("max_position_embeddings") or config.model.context
    backend, named = _write_tokenizer(folder, tokenizer, extras, context)

    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    ids["pad_token_id"] = backend.token_to_id(named.get("pad_token", ""))
    write_json(folder / SETTINGS, settings | ids)

    added = backend.get_added_tokens_decoder()
    stops = [x for x in dict.fromkeys([tokenizer.end_id, *extras.stop_ids]) if x in added]
    generation: dict[str, Any] = dict(ids)
    if "positions" in params:  # past whose end it would crash
        # `pipeline` asks for 256 new tokens unless there is a `max_length`, and takes 20 for none.
        generation["max_length"] = 19 if context == 20 else context
    if len(stops) > 1:
        generation["eos_token_id"] = stops
    write_json(folder / GENERATION, generation)

    lora = Lora.of(config)
    params = lora.merged(params) if lora else params
    _write_tensors(folder / WEIGHTS, family.their_tensors(params, config.model.layers))


def check_adapters(config: ConfigDict, extras: Extras | None) -> None:
    """Refuses a run that is not a pretrained model's own weights with adapters."""
    if not config.lora.rank:
        raise UserError("--format=peft needs a run with lora.rank. Use --format=transformers.")
    if not (extras and extras.base):
        raise UserError(
            "This run's frozen weights are not those of a model.pretrained, so its adapters alone "
            "would fit no model. Use --format=transformers."
        )


def write_adapters(
    folder: Path,
    config: ConfigDict,
    params: Params,
    tokenizer: byte_pairs.BytePairs,
    extras: Extras | None,
) -> None:
    """Writes the adapters as `peft` does, and the tokenizer."""
    assert extras is not None  # see `check_adapters`
    family, rank, scale = _FAMILIES[config.model.body], config.lora.rank, config.lora.scale
    tensors, ranks = {}, {}
    for module, a, b in family.their_adapters(params[ADAPTERS], config.model.layers):
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.ascontiguousarray(a)
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(b)
        ranks[".".join(module.split(".")[-2:])] = len(a)  # GPT-2 has two c_proj in a layer
    joined = {name: own for name, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": extras.base,
        "target_modules": sorted(ranks),
        "fan_in_fan_out": not family.transposes,
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": joined,
        "alpha_pattern": {name: scale * own for name, own in joined.items()},
    }
    write_json(folder / "adapter_config.json", settings)
    context = (extras.model or {}).get("max_position_embeddings", config.model.context)
    _write_tokenizer(folder, tokenizer, extras, context)
    _write_tensors(folder / "adapter_model.safetensors", tensors)


def _write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    shutil.copymode(path.with_name(tokenizer_files.SETTINGS), path)  # the library makes it private


def _write_tokenizer(
    folder: Path, tokenizer: byte_pairs.BytePairs, extras: Extras, context: int
) -> tuple[Tokenizer, dict[str, Any]]:
    """Writes both of the tokenizer's files, and returns what `_tokenizer_with_roles` does."""
    backend, named = _tokenizer_with_roles(tokenizer, extras.tokenizer)
    backend.save(str(folder / byte_pairs.FILE))
    settings = named | _TOKENIZER | {"model_max_length": context}
    write_json(folder / tokenizer_files.SETTINGS, settings)
    return backend, named


def _tokenizer_with_roles(
    tokenizer: byte_pairs.BytePairs, imported: dict[str, Any]
) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns the tokenizer to write, and settings that name its start, end and pad tokens.

    Only an added token gets a role: `transformers` would add any other, and split text at it.
    """
    backend = Tokenizer.from_str(tokenizer.definition)
    added = {index: x.content for index, x in backend.get_added_tokens_decoder().items()}
    settings = imported | {"bos_token": added.get(tokenizer.start_id)}
    if tokenizer.end_id is not None:
        settings["eos_token"] = added.get(tokenizer.end_id)
    for role in ROLES:
        if settings.get(role) not in added.values():
            settings.pop(role, None)
    settings[OTHER_SPECIAL] = [x for x in imported.get(OTHER_SPECIAL, ()) if x in added.values()]
    if "eos_token" in settings:
        settings.setdefault("pad_token", settings["eos_token"])
    elif "pad_token" not in settings and backend.token_to_id(_BYTE_FF) is not None:
        # A new row would change the softmax. No UTF-8 text has this byte, so its row is free.
        definition = json.loads(tokenizer.definition)
        vocabulary = definition["model"]["vocab"]
        vocabulary[_PAD] = vocabulary.pop(_BYTE_FF)
        backend = Tokenizer.from_str(json.dumps(definition))
        backend.add_special_tokens([_PAD])
        settings["pad_token"] = _PAD
    return backend, settings
