"""A frozen `sentence-transformers` model, which reads a text whole and only once.

Shape key: N texts, E the model's width.
"""

import contextlib
import hashlib
import itertools
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from adv_core.data.cache import private_folder
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.storage import digest, replacing

_CACHE_KIND = "encodings"
_TEXTS_PER_FILE = 256  # of the cache, and so the most that an interruption loses
_MAX_PIECE = 512  # tokens; attention's cost and memory grow with the square
_SPECIAL_TOKENS = 4  # that a model may put around a piece
_MIN_CACHED, _LONG_WORD = 10_000, 30  # characters
_IF_MOVED = (
    "If it has moved, run `advtext --workdir=RUN --config.model.encoder=NEW_PLACE` once, or call "
    "an estimator's `set_params(encoder=NEW_PLACE)`."
)


class Pretrained:
    """Turns texts into unit vectors.

    Args:
      name: a model on the Hugging Face Hub, or its folder.
      expected: the fingerprint that it must have, if any.

    Attributes:
      fingerprint: a hash of what the model computes, wherever it came from.
    """

    def __init__(self, name: str, expected: str = "") -> None:
        self._model = _load(name, _IF_MOVED if expected else "")
        self._prompt = self._model.prompts.get(self._model.default_prompt_name, "")
        self.fingerprint = self._fingerprint()
        if expected not in ("", self.fingerprint):
            raise UserError(
                f"model.encoder={name} is not the encoder that the weights were trained with. "
                f"Restore that one, or train a new run. {_IF_MOVED}"
            )

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """[N, E] the mean of each text's pieces, weighted by length, at length 1; zero if blank.

        The cache keeps each text's hash and vector. A few queries are quicker without it.
        """
        if sum(map(len, texts)) < _MIN_CACHED:
            return self._compute(texts)
        keys = [hashlib.sha256(x.encode(errors="replace")).hexdigest()[:32] for x in texts]
        by_key, folder = dict(zip(keys, texts, strict=True)), private_folder(_CACHE_KIND)
        vectors = self._cached(folder, set(keys))
        new = [key for key in by_key if key not in vectors]
        if new:
            say(f"Encoding {len(new):,} documents. If this is stopped, it goes on from there.")
        with tqdm(desc="encode", total=len(new), leave=False, disable=None) as bar:
            for start in range(0, len(new), _TEXTS_PER_FILE):
                own = new[start : start + _TEXTS_PER_FILE]
                computed = self._compute([by_key[key] for key in own])
                with replacing(folder / f"{self.fingerprint}-{digest([], own)}.npz") as draft:
                    np.savez(draft, keys=np.array(own, "S"), vectors=computed)
                vectors.update(zip(own, computed, strict=True))
                bar.update(len(own))
        return np.stack([vectors[key] for key in keys])

    def _cached(self, folder: Path, wanted: set[str]) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for path in sorted(folder.glob(f"{self.fingerprint}-*.npz")):
            # A zip file has checksums, so the texts of a damaged one are encoded again.
            with (
                contextlib.suppress(zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError),
                np.load(path) as npz,
            ):
                keys = npz["keys"].astype(str).tolist()
                if not wanted.isdisjoint(keys):
                    found |= dict(zip(keys, npz["vectors"], strict=True))
        return found

    def _compute(self, texts: Sequence[str]) -> np.ndarray:
        pieces = [self._pieces(text) if text.strip() else [] for text in texts]
        flat = list(itertools.chain(*pieces))
        encoded = self._model.encode([*flat, ""], show_progress_bar=False)  # "" gives the width
        lengths = np.array([len(piece) for piece in flat], np.float32)
        owners = np.repeat(np.arange(len(texts)), [len(own) for own in pieces])
        sums = np.zeros((len(texts), encoded.shape[1]), np.float32)
        np.add.at(sums, owners, lengths[:, None] * encoded[:-1])
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)

    def _pieces(self, text: str) -> list[str]:
        """Returns a text in pieces that the model can read whole, cut at spaces if it has any."""
        limit = self._model.max_seq_length
        if limit in (None, math.inf):
            return [text]
        tokens = self._model.tokenizer.tokenize(self._prompt + text, verbose=False)
        room = max(1, min(limit, _MAX_PIECE) - _SPECIAL_TOKENS)
        count = min(math.ceil(len(tokens) / room), len(text))
        if count < 2:
            return [text]
        cuts = [0]
        for index in range(1, count):
            even = len(text) * index // count
            space = text.rfind(" ", max(cuts[-1] + 1, even - _LONG_WORD), even + 1)
            cuts.append(even if space < 0 else space)
        parts = (text[start:end] for start, end in itertools.pairwise([*cuts, len(text)]))
        return [piece for part in parts for piece in self._pieces(part)]

    def _fingerprint(self) -> str:
        model = self._model
        # Names change with the library. A BERT's unused pooler may be drawn afresh at each load.
        weights = sorted(
            hashlib.sha256(x.detach().cpu().contiguous().numpy().data).hexdigest()
            for name, x in model.named_parameters()
            if "pooler" not in name
        )
        pooling = [module.pooling_mode for module in model if hasattr(module, "pooling_mode")]
        vocabulary = sorted(model.tokenizer.get_vocab())
        return digest([], weights, vocabulary, pooling, model.max_seq_length, self._prompt)


def locate(name: str) -> str:
    """Returns a folder's absolute path, so that a run finds it from anywhere, or else the name."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if name and folder.is_dir() else name


def _load(name: str, advice: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer  # slow to import, and an extra
    except ImportError as error:
        raise UserError(
            f"model.encoder needs sentence-transformers ({error}). In advtext's folder, run "
            "`pip install '.[encoders]'`. Or give vectors of your own as data.vector_column."
        ) from None
    try:
        return SentenceTransformer(locate(name)).float()
    except Exception as error:  # its loaders and the Hub's client have no common error
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load model.encoder={name}: {cause}\nGive the folder of a "
            "sentence-transformers model, or its name on the Hugging Face Hub, which needs the "
            f"network once, and HF_TOKEN if it is private. {advice}".strip()
        ) from None
