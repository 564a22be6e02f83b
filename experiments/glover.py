"""What still sets Glover's code apart from `news20_adm`, for the study `glover`.

    pip install nltk
    python -m experiments.glover

That writes his tokens of the whole posts, and of their bodies alone, to runs/texts. As a config,
this file trains his model: it replaces two parts of ours, for the rest of the process.
"""

import functools
import json
from pathlib import Path
from unittest import mock

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from adv_core import load_config
from adv_core.data.corpora import locate
from adv_docgan import models
from adv_docgan.data import batches, corpora


class FixedOrder:
    """One permutation, read again and again."""

    def __init__(self, size: int, seed: int) -> None:
        self._order = np.random.default_rng(seed).permutation(size).astype(np.int32)

    def take(self, start: int, count: int) -> np.ndarray:
        """Positions `start` to `start + count` of the sequence."""
        return self._order.take(range(start, start + count), mode="wrap")


def get_config(variant: str = "") -> ConfigDict:
    untruncated = nn.initializers.variance_scaling(2, "fan_in", "normal")
    dense = functools.partial(models._dense, kernel_init=untruncated)
    mock.patch.object(models, "_dense", dense).start()  # unlike `=`, it fails on a stale name
    mock.patch.object(batches, "Shuffled", FixedOrder).start()
    return load_config(f"news20_adm:{variant}")


def write_texts(folder: Path) -> None:
    """Writes each text as the words of his that NLTK finds in it. His code drops the first word."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    _, *words = locate(corpora.GLOVERS_WORDS, None)["words"].read_text(encoding="utf-8").split()
    vocabulary, sentences, tokens = set(words), PunktSentenceTokenizer(), NLTKWordTokenizer()

    def known_words(text: str) -> str:
        found = (x.lower() for one in sentences.tokenize(text) for x in tokens.tokenize(one))
        return " ".join(word for word in found if word in vocabulary)

    posts = corpora.read_posts(locate(corpora.NEWS20, None))
    bodies = [post._replace(text=post.text.partition("\n\n")[2]) for post in posts]
    inputs = {"posts": posts, "bodies": [body for body in bodies if body.text.strip()]}
    for name, documents in inputs.items():
        for split in ("train", "test"):
            own = [document for document in documents if document.split == split]
            lines = [json.dumps({"text": known_words(x.text), "label": x.label}) for x in own]
            path = folder / f"glover_{name}" / f"{split}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
            print(f"{path}: {len(lines):,} documents")


if __name__ == "__main__":
    write_texts(Path("runs/texts"))
