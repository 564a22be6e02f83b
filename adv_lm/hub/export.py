"""Writing a run's model as a folder that `transformers` loads."""

import json
import shutil
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from tokenizers import Tokenizer

from adv_core.config import flatten
from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import write_json
from adv_lm.hub import tokenizer_files
from adv_lm.hub.source import FAMILIES, GENERATION, SETTINGS, WEIGHTS
from adv_lm.hub.tokenizer_files import OTHER_SPECIAL, ROLES, Extras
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
                f"--format=transformers needs a model with {key}={wanted}. This run has "
                f"{config[key]}."
            )


def write_model(
    folder: Path,
    config: ConfigDict,
    params: Params,
    tokenizer: byte_pairs.BytePairs,
    extras: Extras | None = None,
) -> None:
    """Writes the settings, the tokenizer and the weights into an empty folder."""
    import safetensors.numpy

    extras, family = extras or Extras({}, []), _FAMILIES[config.model.body]
    settings = family.their_settings(flatten(config), extras.model or {})
    settings |= {"vocab_size": len(tokenizer), "tie_word_embeddings": config.model.tied}
    context = settings.get("max_position_embeddings") or config.model.context
    backend, named = _tokenizer_with_roles(tokenizer, extras.tokenizer)
    backend.save(str(folder / byte_pairs.FILE))
    write_json(
        folder / tokenizer_files.SETTINGS, named | _TOKENIZER | {"model_max_length": context}
    )

    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    ids["pad_token_id"] = backend.token_to_id(named.get("pad_token", ""))
    write_json(folder / SETTINGS, settings | ids)

    added = backend.get_added_tokens_decoder()
    stops = [x for x in dict.fromkeys([tokenizer.end_id, *extras.stop_ids]) if x in added]
    # `pipeline` asks for 256 new tokens unless there is a `max_length`, and takes 20 for none.
    generation: dict[str, Any] = {**ids, "max_length": 19 if context == 20 else context}
    if len(stops) > 1:
        generation["eos_token_id"] = stops
    write_json(folder / GENERATION, generation)

    tensors = family.their_tensors(params, config.model.layers)
    safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / SETTINGS, folder / WEIGHTS)  # the library makes it private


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
