"""The named corpora's TFDS builders, registered with TFDS: one record a line, in order."""

from adv_core.data.tfds import builder_class
from adv_lm.language.data.corpora import CORPORA


class Ptb(builder_class(CORPORA["ptb"])):  # type: ignore[misc]
    """The Penn Treebank."""


class Wikitext2(builder_class(CORPORA["wikitext2"])):  # type: ignore[misc]
    """WikiText-2."""
