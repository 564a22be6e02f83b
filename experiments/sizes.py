"""Writes the inputs of the study `sizes` to runs/texts: two collections, and a quick encoder.

    python -m experiments.sizes

The encoder is the mean of MiniLM's word vectors. It has MiniLM's width and goes through the same
cache, but has no layers, whose time would hide how training grows.
"""

import json
import random
from pathlib import Path

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from adv_core.data.corpora import locate
from adv_docgan.data import corpora
from experiments.arms import SIZES
from experiments.rivals import PRETRAINED

_FOLDER = Path("runs/texts")
_MIN_WORDS = 8


def write_collections() -> None:
    """Writes samples of the distinct lines of 20 Newsgroups' posts, with their groups as labels."""
    posts = corpora.read_posts(locate(corpora.NEWS20, None))
    labels = {line: post.label for post in posts for line in post.text.splitlines()}
    lines = [line for line in labels if len(line.split()) >= _MIN_WORDS]
    for size in SIZES:
        sample = random.Random(0).sample(lines, size)
        records = (json.dumps({"text": line, "label": labels[line]}) for line in sample)
        (_FOLDER / f"lines_{size}.jsonl").write_text("\n".join(records), encoding="utf-8")


def write_encoder() -> None:
    """Saves MiniLM's tokenizer and word vectors as a model of their own."""
    model = SentenceTransformer(PRETRAINED)
    vectors = model[0].auto_model.get_input_embeddings().weight.detach()
    static = StaticEmbedding(model.tokenizer, vectors)
    SentenceTransformer(modules=[static]).save(str(_FOLDER / "static_minilm"))


if __name__ == "__main__":
    _FOLDER.mkdir(parents=True, exist_ok=True)
    write_collections()
    write_encoder()
