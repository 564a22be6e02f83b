"""Reading the model that `model.pretrained` names, from a folder or from the Hugging Face Hub."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import digest, read_json
from adv_lm.hub import tokenizer_files
from adv_lm.hub.gpt2 import GPT2
from adv_lm.hub.layout import HEAD, Family, check_design
from adv_lm.hub.llama import LLAMA
from adv_lm.hub.tokenizer_files import Extras
from adv_lm.tokenizers import byte_pairs

SETTINGS, WEIGHTS, GENERATION = "config.json", "model.safetensors", "generation_config.json"
INDEX = "model.safetensors.index.json"  # which names the files of a sharded model
FAMILIES = (GPT2, LLAMA)

# Stored runs hold a hash of these files, so the list is fixed.
_MAIN_FILES = (SETTINGS, WEIGHTS, byte_pairs.FILE, *tokenizer_files.OLD_DEFINITION)
_EXPORTED_AS_IMPORTED = ("model_type", "max_position_embeddings")


@dataclasses.dataclass(frozen=True)
class _Tensors(Mapping[str, np.ndarray]):
    """Tensors that are read one at a time, each from its file and under its name there."""

    places: dict[str, tuple[Path, str]]

    def __getitem__(self, name: str) -> np.ndarray:
        path, key = self.places[name]
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(key)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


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
        sizes = self._family.our_settings(self._settings, self._label)
        return sizes | {"model.body": self._family.body, "model.tied": HEAD not in self._tensors}

    def digest(self) -> str:
        """A hash of its sizes, weights and vocabulary."""
        return digest(self._folder / file for file in (*_MAIN_FILES, *self._shards))

    def tokenizer(self) -> byte_pairs.BytePairs:
        """Its tokenizer, with a token for every row of the embedding."""
        folder = self._folder
        has_old = all((folder / file).exists() for file in tokenizer_files.OLD_DEFINITION)
        if not (has_old or (folder / byte_pairs.FILE).exists()):
            raise UserError(f"{self._label} has no {byte_pairs.FILE}.")
        rows = self._settings["vocab_size"]
        try:
            tokenizer = tokenizer_files.read_tokenizer(folder, self._settings)
        except UserError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"The tokenizer of {self._label} is damaged, or cannot spell a line's end."
            ) from error
        if len(tokenizer) > rows:
            raise UserError(
                f"The tokenizer of {self._label} has {len(tokenizer):,} tokens, but its embedding "
                f"has only {rows:,}."
            )
        return tokenizer

    def extras(self) -> Extras:
        """What only an export needs of it."""
        generation = read_json(self._folder / GENERATION) or self._settings
        stop_ids = tokenizer_files.as_ids(generation.get("eos_token_id"))
        model = {key: x for key, x in self._settings.items() if key in _EXPORTED_AS_IMPORTED}
        base = str(self._folder.resolve()) if self.is_local else self.name
        return Extras(tokenizer_files.read_settings(self._folder), stop_ids, model, base)

    def params(self, layers: int, context: int | None = None) -> Params:
        """Its weights in their own type, with only the first `context` of any learned positions."""
        try:
            params = self._family.our_params(self._tensors, layers)
        except KeyError as error:
            raise UserError(f"The weights of {self._label} have no tensor {error}.") from None
        if "positions" in params:
            params["positions"] = params["positions"][:context]
        return params

    @functools.cached_property
    def _tensors(self) -> _Tensors:
        """Its tensors, with a head only if `transformers` 5 would leave that untied.

        Under a config that ties them, either matrix stands for both, unless the two differ.
        """
        places = {}
        for file in self._shards or [WEIGHTS]:
            for key in self._names_in(file):
                places[key.removeprefix(self._family.prefix)] = self._folder / file, key
        tensors, embedding = _Tensors(places), next(iter(self._family.names))
        if self._settings["tie_word_embeddings"]:
            if HEAD in places:
                places.setdefault(embedding, places[HEAD])
                if np.array_equal(tensors[embedding], tensors[HEAD]):
                    del places[HEAD]
        elif HEAD not in places:
            raise UserError(f"{self._label} has tie_word_embeddings=False, but no tensor {HEAD!r}.")
        if embedding not in places:
            raise UserError(f"The weights of {self._label} have no tensor {embedding!r}.")
        return tensors

    def _names_in(self, file: str) -> list[str]:
        if not (self._folder / file).exists():
            retry = " If a download was cut short, repeat the command online."
            raise UserError(
                f"{self._label} has no {file}. PyTorch's pickles are not read: save the model "
                "again with `save_pretrained`." + ("" if self.is_local else retry)
            )
        try:
            with safetensors.safe_open(self._folder / file, "numpy") as opened:
                return opened.keys()
        except safetensors.SafetensorError as error:
            raise UserError(f"The {file} of {self._label} is damaged: {error}") from None

    @property
    def _label(self) -> str:
        return f"model.pretrained={self.name}"

    @functools.cached_property
    def _folder(self) -> Path:
        return self._find(*_MAIN_FILES, *self._shards, GENERATION, *tokenizer_files.SIDE_FILES)

    @functools.cached_property
    def _description(self) -> Path:
        """A folder with the small files that say what else to fetch."""
        return self._find(SETTINGS, INDEX)

    @functools.cached_property
    def _shards(self) -> list[str]:
        """The files that hold its weights, unless that is `WEIGHTS` alone."""
        if self.is_local and (self._description / WEIGHTS).exists():  # an index may be left over
            return []
        index = read_json(self._description / INDEX) or {}
        return sorted({Path(file).name for file in index.get("weight_map", {}).values()})

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """Its `config.json`, with the defaults of its kind of model."""
        settings = read_json(self._description / SETTINGS)
        if settings is None:
            raise UserError(f"{self._label} has no {SETTINGS}, so it is no `transformers` model.")
        if "format_version" in settings:
            raise UserError(f"{self._label} is a run of advtext's. Give it as init_from.")
        defaults = {kind: x for family in FAMILIES for kind, x in family.defaults.items()}
        kind = settings.get("model_type")
        if kind not in defaults:
            raise UserError(
                f"{self._label} has the architecture {kind!r}. Only the model_type "
                f"{', '.join(defaults)} are supported."
            )
        check_design(settings, {"quantization_config": (None,)}, self._label)
        return {**defaults[kind], **settings}

    @property
    def _family(self) -> Family:
        return next(one for one in FAMILIES if self._settings["model_type"] in one.defaults)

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
