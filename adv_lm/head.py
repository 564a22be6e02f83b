"""A softmax model's output layer, tied to its input embedding or not."""

from typing import NamedTuple, Self

from jax import Array

from adv_core.devices.matmul import product, stored, transposed
from adv_core.devices.slices import whole
from adv_core.state import Params

UNTIED = "output_embedding"  # a parameter only of a model that is not tied


class Head(NamedTuple):
    """The weights that turn a context vector h into logits, embedding · h + bias."""

    embedding: Array  # [V, D]
    bias: Array | None  # [V]

    @classmethod
    def of(cls, params: Params) -> Self:
        """A model's own output vectors if it has them, and else its input embedding."""
        embedding = whole(params[UNTIED if UNTIED in params else "embedding"])
        if embedding.dtype.itemsize < 4:  # as a pretrained model's may be
            embedding = embedding.astype("float32")
        return cls(embedding, params.get("output_bias"))


def logits_by_word(embedding_VD: Array, hidden_MD: Array) -> Array:
    """Returns [V, M] logits of a few vectors. A CPU would copy a right operand of V columns."""
    return stored(product(embedding_VD, transposed(hidden_MD), hidden_MD.dtype))
