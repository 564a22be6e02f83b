"""TFDS builders for the Penn Treebank and WikiText-2: one record a line, in order."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from adv_core.text_files import read_lines
from adv_core.tfds_data import CorpusBuilder
from adv_lm.lstm.corpora import PUBLISHED


class _LineBuilder(CorpusBuilder, skip_registration=True):  # type: ignore[call-arg]
    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {split: self._generate_examples(path) for split, path in self._split_files().items()}

    def _generate_examples(self, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
        return ((number, {"text": line}) for number, line in enumerate(read_lines(path)))


class Ptb(_LineBuilder):
    """The Penn Treebank (Marcus et al. 1993), as prepared by Mikolov et al. (2010)."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = PUBLISHED["ptb"].corpus


class Wikitext2(_LineBuilder):
    """WikiText-2 (Merity et al. 2016), word level. CC BY-SA."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = PUBLISHED["wikitext2"].corpus


BUILDERS = {"ptb": Ptb, "wikitext2": Wikitext2}
