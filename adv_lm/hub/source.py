"""Reading the model that `model.pretrained` names, from a folder or from the Hugging Face Hub."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import digest, read_json
from adv_lm.hub import layout, tokenizer_files
from adv_lm.hub.tokenizer_files import Extras
from adv_lm.tokenizers import byte_pairs

SETTINGS, WEIGHTS, GENERATION = "config.json", "model.safetensors", "generation_config.json"

# Stored runs hold a hash of these files, so the list is fixed.
_MAIN_FILES = (SETTINGS, WEIGHTS, byte_pairs.FILE, *tokenizer_files.OLD_DEFINITION)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model in `transformers`' format. Nothing is fetched until it is asked for.

    Attributes:
      name: a local folder, or a model's name on the Hub.
    """

    name: str

    @property
    def is_local(self) -> bool:
        """Whether it is a folder on this machine."""
        return Path(self.name).expanduser().is_dir()

    def settings(self) -> dict[str, Any]:
        """The model's shape, as config keys. It refuses another architecture before any weights."""
        sizes = layout.our_settings(self._read_settings(self._find(SETTINGS)), self._label)
        return sizes | {"model.tied": layout.HEAD not in self._tensors()}

    def digest(self) -> str:
        """A hash of its sizes, weights and vocabulary."""
        return digest(self._folder / file for file in _MAIN_FILES)

    def tokenizer(self) -> byte_pairs.BytePairs:
        """Its tokenizer, with a token for every row of the embedding."""
        folder = self._folder
        has_old = all((folder / file).exists() for file in tokenizer_files.OLD_DEFINITION)
        if not (has_old or (folder / byte_pairs.FILE).exists()):
            raise UserError(f"{self._label} has no {byte_pairs.FILE}.")
        settings = self._read_settings(folder)
        rows = settings.get("vocab_size", 50_257)
        try:
            tokenizer = tokenizer_files.read_tokenizer(folder, settings)
        except UserError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"The tokenizer of {self._label} is damaged, or is not byte-level as GPT-2's is."
            ) from error
        if len(tokenizer) > rows:
            raise UserError(
                f"The tokenizer of {self._label} has {len(tokenizer):,} tokens, but its embedding "
                f"has only {rows:,}."
            )
        return tokenizer

    def extras(self) -> Extras:
        """What only an export needs of it."""
        generation = read_json(self._folder / GENERATION) or self._read_settings(self._folder)
        stop_ids = tokenizer_files.as_ids(generation.get("eos_token_id"))
        return Extras(tokenizer_files.read_settings(self._folder), stop_ids)

    def params(self, layers: int, context: int | None = None) -> Params:
        """Its weights, with only the first `context` positions if that is given."""
        try:
            params = layout.our_params(self._tensors(), layers)
        except KeyError as error:
            raise UserError(f"The {WEIGHTS} of {self._label} has no tensor {error}.") from None
        return params | {"positions": params["positions"][:context]}

    def _tensors(self) -> dict[str, np.ndarray]:
        """Its tensors, among which is a head only if that is not tied."""
        import safetensors.numpy

        path = self._folder / WEIGHTS
        if not path.exists():
            retry = " If a download was cut short, repeat the command online."
            raise UserError(
                f"{self._label} has no {WEIGHTS}. PyTorch's pickles and sharded weights are not "
                "read: save the model again with `save_pretrained`, as one file."
                + ("" if self.is_local else retry)
            )
        try:
            tensors = safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise UserError(f"The {WEIGHTS} of {self._label} is damaged: {error}") from None
        return layout.tie(tensors, self._read_settings(self._folder), self._label)

    @property
    def _label(self) -> str:
        return f"model.pretrained={self.name}"

    @functools.cached_property
    def _folder(self) -> Path:
        return self._find(*_MAIN_FILES, GENERATION, *tokenizer_files.SIDE_FILES)

    def _read_settings(self, folder: Path) -> dict[str, Any]:
        settings = read_json(folder / SETTINGS)
        if settings is None:
            raise UserError(f"{self._label} has no {SETTINGS}, so it is no `transformers` model.")
        if "format_version" in settings:
            raise UserError(f"{self._label} is a run of advtext's. Give it as init_from.")
        return settings

    def _find(self, *files: str) -> Path:
        """A folder with those of these files that the model has."""
        path = Path(self.name).expanduser()
        if self.is_local:
            return path
        if path.exists() or self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise UserError(f"model.pretrained: there is no folder {self.name}.")
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=list(files)))
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise UserError(
                f"{self._label} is no folder here, and no model that you may read on the Hugging "
                "Face Hub. Check the name. A private or gated model needs HF_TOKEN."
            ) from None
        except (OSError, huggingface_hub.utils.httpx.HTTPError) as error:
            raise UserError(
                f"{self._label} is no folder here, and could not be downloaded from the Hugging "
                f"Face Hub ({type(error).__name__}). Check the name and the network or, to work "
                "offline, give a local folder with the model's files."
            ) from None
