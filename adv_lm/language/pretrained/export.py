"""Writing a run's model as a folder that `transformers` loads."""

import shutil
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.config import flatten
from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import write_json
from adv_lm.language.pretrained import layout
from adv_lm.language.pretrained.source import SETTINGS, WEIGHTS
from adv_lm.tokenizers import byte_pairs


def check_exportable(config: ConfigDict) -> None:
    """Refuses a model that GPT-2's format cannot hold."""
    for key, wanted, holds in (
        ("model.body", "transformer", config.model.body == "transformer"),
        ("model.experts", "1", config.model.experts == 1),
        ("data.tokenizer", "subwords or bytes", config.data.tokenizer != "words"),
    ):
        if not holds:
            raise UserError(
                f"--format=transformers needs a model of GPT-2's design, with {key}={wanted}. This "
                f"run has {config[key]}."
            )


def write_model(
    folder: Path, config: ConfigDict, params: Params, tokenizer: byte_pairs.BytePairs
) -> None:
    """Writes the settings, the tokenizer and the weights into an empty folder."""
    import safetensors.numpy

    settings = layout.their_settings(flatten(config), len(tokenizer))
    # The general class reads the tokenizer's file as it is. GPT-2's would impose its own splitting.
    about: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    about["model_max_length"] = config.model.context
    for name, token in (("bos_token", tokenizer.start_id), ("eos_token", tokenizer.end_id)):
        settings[f"{name}_id"] = token
        if token is not None and token != tokenizer.eos_id:
            about[name] = tokenizer.decode([token])
    write_json(folder / SETTINGS, settings)
    write_json(folder / "tokenizer_config.json", about)
    (folder / byte_pairs.FILE).write_bytes(tokenizer.definition.encode())
    tensors = layout.their_tensors(params, config.model.layers)
    safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / SETTINGS, folder / WEIGHTS)  # the library makes it private
