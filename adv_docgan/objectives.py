"""The document models' training losses.

Parameters are {"model": the encoder with any decoder, "generator": ..., "head": ...}.
Shape key: B batch, V vocabulary, H code, J joined vector, L words in a packed row.
"""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from adv_core.devices.sharding import rows_of_all_devices, sum_over_devices
from adv_core.noise import Noise
from adv_core.state import Aux, Batch, ModelState, Params
from adv_docgan import losses
from adv_docgan.bag_of_words import WEIGHTED_LENGTH
from adv_docgan.data.batches import documents_of, pairs_of
from adv_docgan.models import (
    NOISE_SIZE,
    Autoencoder,
    DocNADE,
    Generator,
    Projection,
    apply_head,
    batch_mean,
)

_HEAD_DROPOUT, _HEAD_TEMPERATURE, _TARGET_TEMPERATURE = 0.1, 0.15, 0.05


@dataclasses.dataclass(frozen=True)
class Game:
    """The two players' losses, as in Glover's code. Without negatives it is a plain autoencoder.

    Attributes:
      autoencoder: the discriminator.
      generator: used when `negatives` is "generator".
      negatives: the documents whose energy is pushed up: "generator", "none", "shuffled" (a real
        document's values on random words) or "random" (each word drawn at its own frequency).
      weighted: whether documents are term weights of a fixed length, rather than binary.
      margin: the mean energy of negatives past which they are left alone.
      corruption: the share of the input that is zeroed, without rescaling.
      shared_mask: one corruption mask for the whole batch, rather than one a document.
      pull_away: the weight of the generator's penalty on samples whose codes point the same way.
    """

    autoencoder: Autoencoder
    generator: Generator
    negatives: str
    weighted: bool
    margin: float
    corruption: float
    shared_mask: bool
    pull_away: float = 0.0

    def discriminator_loss(
        self, params: Params, state: ModelState, batch: Batch, key: Array
    ) -> tuple[Array, Aux]:
        """f_D, with the hinge on the batch's mean energy."""
        noise, real_BV, count = Noise(key, batch.row_ids), documents_of(batch), batch.is_real.sum()
        keep = self._corruption_mask(noise)
        if self.negatives == "none":
            total = jnp.sum(batch.is_real * self._energy(params, real_BV, keep))
            return total, Aux(count, state, {})
        fake_BV = self._negatives(params, batch, noise)
        energies_2B = self._energy(params, jnp.stack([real_BV, fake_BV]), keep)
        real, fake = batch_mean(energies_2B.T, batch.is_real, sharded=True)
        metrics = {"real_energy": count * real, "fake_energy": count * fake}
        total = count * losses.discriminator_loss(real, fake, self.margin)
        return total, Aux(count, state, metrics)

    def generator_loss(
        self, params: Params, state: ModelState, batch: Batch, key: Array
    ) -> tuple[Array, Aux]:
        """f_G. Its gradient flows through both the autoencoder's input and its target."""
        noise = Noise(key, batch.row_ids)
        fake_BV, keep = self._negatives(params, batch, noise), self._corruption_mask(noise)
        total = jnp.sum(batch.is_real * losses.generator_loss(self._energy(params, fake_BV, keep)))
        count = batch.is_real.sum()
        if self.pull_away:
            layer = params["model"]["encoder"]
            codes_BH = self.autoencoder.activate(fake_BV @ layer["kernel"] + layer["bias"])
            total += count * self.pull_away * _mean_squared_cosine(codes_BH, batch.is_real)
        return total, Aux(count, state, {})

    def _energy(self, params: Params, documents: Array, keep: Array) -> Array:
        inputs = (documents * keep).reshape(-1, self.autoencoder.vocab_size)
        outputs = cast(Array, self.autoencoder.apply({"params": params["model"]}, inputs))
        return losses.reconstruction_energy(documents, outputs.reshape(documents.shape))

    def _corruption_mask(self, noise: Noise) -> Array:
        draw = noise.shared_mask if self.shared_mask else noise.mask
        return draw("corruption", self.corruption, (self.autoencoder.vocab_size,)) > 0

    def _negatives(self, params: Params, batch: Batch, noise: Noise) -> Array:
        vocab_size = self.autoencoder.vocab_size
        if self.negatives == "shuffled":
            return documents_of(batch)[:, noise.shared_permutation("shuffled", vocab_size)]
        if self.negatives == "random":
            is_drawn_BV = noise.uniform("random", (vocab_size,)) < batch.resident["frequencies"]
            fake_BV = is_drawn_BV * batch.resident["typical_values"]
        else:
            z = noise.normal("z", (NOISE_SIZE,))
            logits_BV: Any = self.generator.apply({"params": params["generator"]}, z, batch.is_real)
            fake_BV = jax.nn.sigmoid(logits_BV)
        return WEIGHTED_LENGTH * _unit_rows(fake_BV) if self.weighted else fake_BV


def contrastive_loss(
    model: Projection,
    temperature: float,
    params: Params,
    state: ModelState,
    batch: Batch,
    key: Array,
) -> tuple[Array, Aux]:
    """−log p that one view of a document picks its other view from the whole batch's (InfoNCE).

    The logits are cosines of centred codes over the temperature. Both directions count equally.
    """
    own_B2H = model.apply({"params": params["model"]}, batch.rows["terms"], batch.rows["values"])
    codes_B2H, is_real_B = rows_of_all_devices((own_B2H, batch.is_real))
    codes_B2H -= codes_B2H.mean(axis=(0, 1), where=is_real_B[:, None, None])
    logits_BB = _unit_rows(codes_B2H[:, 0]) @ _unit_rows(codes_B2H[:, 1]).T / temperature
    normalisers = (jax.nn.logsumexp(x, axis=1, where=is_real_B) for x in (logits_BB, logits_BB.T))
    losses_B = sum(normalisers) / 2 - logits_BB.diagonal()
    return jnp.sum(batch.is_real * losses_B[batch.row_ids]), Aux(batch.is_real.sum(), state, {})


def head_loss(
    vector_dropout: float, params: Params, state: ModelState, batch: Batch, key: Array
) -> tuple[Array, Aux]:
    """The cross-entropy with which a document's code picks among the batch's drawn neighbours.

    The target is a sharper softmax of the joined vectors' own cosines. So a drawn neighbour that is
    far counts little, and another document's that is near counts too. Both directions are averaged.
    With a chance of `vector_dropout`, the head sees a document without its outside vector.
    """
    joined_B2J, noise = pairs_of(batch), Noise(key, batch.row_ids)
    width, size = params["head"]["linear"].shape
    has_vector_B21 = noise.mask("vector", vector_dropout, (2, 1)) > 0
    kept_B2J = noise.mask("head", _HEAD_DROPOUT, (2, width))
    kept_B2J *= has_vector_B21 | (jnp.arange(width) < size)
    own_B2H = apply_head(params["head"], joined_B2J * kept_B2J)
    codes_B2H, joined_B2J, is_real_B = rows_of_all_devices((own_B2H, joined_B2J, batch.is_real))
    codes_B2H -= codes_B2H.mean(axis=(0, 1), where=is_real_B[:, None, None])
    logits_BB = _unit_rows(codes_B2H[:, 0]) @ _unit_rows(codes_B2H[:, 1]).T / _HEAD_TEMPERATURE
    targets_BB = joined_B2J[:, 0] @ joined_B2J[:, 1].T / _TARGET_TEMPERATURE

    def picking(logits_BB: Array, targets_BB: Array) -> Array:
        expected_B = jnp.sum(jax.nn.softmax(targets_BB, where=is_real_B) * logits_BB, axis=1)
        return jax.nn.logsumexp(logits_BB, axis=1, where=is_real_B) - expected_B

    losses_B = (picking(logits_BB, targets_BB) + picking(logits_BB.T, targets_BB.T)) / 2
    return jnp.sum(batch.is_real * losses_B[batch.row_ids]), Aux(batch.is_real.sum(), state, {})


def docnade_loss(
    model: DocNADE, params: Params, state: ModelState, batch: Batch, key: Array
) -> tuple[Array, Aux]:
    """−log p over each document's words, counted by documents: its sum, or for a tree its mean."""
    words_BL, starts_BL, weights_BL = (batch.rows[name] for name in ("words", "starts", "weights"))
    losses_BL = cast(Array, model.apply({"params": params["model"]}, words_BL, starts_BL))
    if model.tree:
        documents = jnp.arange(len(starts_BL))[:, None], starts_BL
        lengths_BL = jnp.zeros_like(weights_BL).at[documents].add(weights_BL)[documents]
        losses_BL /= jnp.maximum(lengths_BL, 1)
    is_first_BL = starts_BL == jnp.arange(starts_BL.shape[1])
    return jnp.sum(weights_BL * losses_BL), Aux(jnp.sum(weights_BL * is_first_BL), state, {})


def _mean_squared_cosine(codes_BH: Array, is_real_B: Array) -> Array:
    """Over the pairs of different rows, on all devices: Σ (sᵢ·sⱼ)² is ‖SᵀS‖², less i = j."""
    units_BH = _unit_rows(codes_BH) * is_real_B[:, None]
    gram_HH, count = sum_over_devices((units_BH.T @ units_BH, is_real_B.sum()))
    return (jnp.sum(gram_HH**2) - count) / jnp.maximum(count * (count - 1), 1)


def _unit_rows(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis=1, keepdims=True) + 1e-12)
