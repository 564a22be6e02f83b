"""The TFDS builder for 20 Newsgroups."""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow_datasets as tfds

from adv_core.tfds_data import CorpusBuilder
from adv_docgan.files import Document
from adv_docgan.news20 import DOCUMENTS, NEWS20, read_posts

FIELDS = ("text", "label", "source")


class News20(CorpusBuilder):
    """20 Newsgroups (Lang 1995), in Jason Rennie's split by date, with headers."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = NEWS20
    fields = FIELDS

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        posts = read_posts(self._split_files())
        return {
            split: self._generate_examples([post for post in posts if post.split == split])
            for split in DOCUMENTS
        }

    def _generate_examples(self, posts: Iterable[Document]) -> Iterator[tuple[int, dict[str, str]]]:
        for number, post in enumerate(posts):
            yield number, {field: getattr(post, field) for field in FIELDS}
