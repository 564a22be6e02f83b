"""Reading the model that `model.pretrained` names, from a folder or from the Hugging Face Hub."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import tokenizers

from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import digest, read_json
from adv_lm.language.pretrained import layout
from adv_lm.tokenizers import byte_pairs

SETTINGS, WEIGHTS = "config.json", "model.safetensors"

_OLD_TOKENIZER = ("vocab.json", "merges.txt")  # GPT-2's own files, which many models have instead
_FILES = (SETTINGS, WEIGHTS, byte_pairs.FILE, *_OLD_TOKENIZER)
_END_OF_TEXT = "<|endoftext|>"
_SPECIAL = re.compile(r"<\|.+\|>|</?s>|<(bos|eos|pad|unk|mask)>|\[(BOS|EOS|CLS|SEP|PAD|UNK|MASK)\]")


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
        """The model's sizes, as config keys. It refuses another architecture before any weights."""
        return layout.our_settings(self._read_settings(self._find(SETTINGS)), self._label)

    def digest(self) -> str:
        """A hash of its files."""
        return digest(self._folder / file for file in _FILES)

    def tokenizer(self) -> byte_pairs.BytePairs:
        """Its tokenizer, with a token for every row of the embedding."""
        folder = self._folder
        is_old = not (folder / byte_pairs.FILE).exists()
        if is_old and not all((folder / file).exists() for file in _OLD_TOKENIZER):
            raise UserError(f"{self._label} has no {byte_pairs.FILE}.")
        settings = self._read_settings(folder)
        rows = settings.get("vocab_size", 50_257)
        try:
            if is_old:
                files = (str(folder / file) for file in _OLD_TOKENIZER)
                backend = tokenizers.Tokenizer.from_str(
                    tokenizers.ByteLevelBPETokenizer(*files).to_str()
                )
            else:
                backend = tokenizers.Tokenizer.from_file(str(folder / byte_pairs.FILE))
            ends = _mark_special_tokens(backend, settings)
            unused = range(backend.get_vocab_size(), rows)  # an embedding may be padded for speed
            backend.add_special_tokens([f"<|unused{index}|>" for index in unused])
            tokenizer = byte_pairs.BytePairs(backend, *ends)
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

    def params(self, layers: int, context: int | None = None) -> Params:
        """Its weights, with only the first `context` positions if that is given."""
        import safetensors.numpy

        if not (path := self._folder / WEIGHTS).exists():
            raise UserError(
                f"{self._label} has no {WEIGHTS}. PyTorch's pickles and sharded weights are not "
                "read: save the model again with `save_pretrained`, as one file."
                + " If a download was cut short, repeat the command online."
                * (not self.is_local)
            )
        try:
            params = layout.our_params(safetensors.numpy.load_file(path), layers)
        except safetensors.SafetensorError as error:
            raise UserError(f"The {WEIGHTS} of {self._label} is damaged: {error}") from None
        except KeyError as error:
            raise UserError(f"The {WEIGHTS} of {self._label} has no tensor {error}.") from None
        return params | {"positions": params["positions"][:context]}

    @property
    def _label(self) -> str:
        return f"model.pretrained={self.name}"

    @functools.cached_property
    def _folder(self) -> Path:
        return self._find(*_FILES)

    def _read_settings(self, folder: Path) -> dict[str, Any]:
        if (settings := read_json(folder / SETTINGS)) is None:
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


def _mark_special_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> list[Any]:
    """Marks them, which `vocab.json` cannot. Returns the ids that start and end a text, or None.

    Many a `config.json` still has GPT-2's ids for another vocabulary, so only special ones count.
    """
    backend.add_special_tokens(sorted(filter(_SPECIAL.fullmatch, backend.get_vocab())))
    special = [i for i, token in backend.get_added_tokens_decoder().items() if token.special]
    ids = (settings.get(f"{name}_token_id") for name in ("bos", "eos"))
    start, end = (x if x in special else backend.token_to_id(_END_OF_TEXT) for x in ids)
    return [end if start is None else start, end]
