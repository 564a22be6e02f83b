"""The TFDS builder for 20 Newsgroups."""

import tensorflow_datasets as tfds

from adv_core.data.tfds import CorpusBuilder, Record
from adv_docgan.data.corpora import DOCUMENTS, NEWS20, read_posts


class News20(CorpusBuilder):
    """20 Newsgroups (Lang 1995), in Jason Rennie's split by date, with headers."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = NEWS20
    fields = ("text", "label", "source")

    def _splits(self) -> dict[str, list[Record]]:
        splits: dict[str, list[Record]] = {split: [] for split in DOCUMENTS}
        for post in read_posts(self._split_files):
            splits[post.split].append({field: getattr(post, field) for field in self.fields})
        return splits
