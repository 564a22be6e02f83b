"""The document models: Glover's two players, and the contrastive model."""

from typing import Any

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.head import Step, Wrap
from benchmarks.pytorch.layers import linear


class Generator(nn.Module):
    """Two layers with batch normalisation and ReLU, and a sigmoid for each word."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(linear(params[f"layer_{i}"]) for i in range(2))
        self.shifts = nn.ParameterList(params[f"shift_{i}"] for i in range(2))
        self.output = linear(params["output"])

    def forward(self, x: Tensor) -> Tensor:
        """[B, V] documents, from [B, 50] noise."""
        for layer, shift in zip(self.layers, self.shifts, strict=True):
            x = F.relu(F.batch_norm(layer(x), None, None, bias=shift, training=True, eps=1e-3))
        return torch.sigmoid(self.output(x))


def game(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """The discriminator's turn and then the generator's, each with fused Adam."""
    encoder, decoder = (linear(params["model"][name]) for name in ("encoder", "decoder"))
    autoencoder = nn.Sequential(encoder, nn.LeakyReLU(config.model.leak), decoder)
    generator, words = Generator(params["generator"]), encoder.in_features
    settings, corruption, resident = config.optimizer, config.model.corruption, {}
    optimizers = [
        torch.optim.Adam(
            m.parameters(), settings.learning_rate, (settings.beta1, 0.999), fused=True
        )
        for m in (autoencoder, generator)
    ]

    def energy(x: Tensor) -> Tensor:
        return (x - autoencoder(x * (torch.rand(words) >= corruption))).square().sum(dim=-1)

    @wrap
    def discriminator_loss(real: Tensor, z: Tensor) -> Tensor:
        with torch.no_grad():
            fake = generator(z)
        real_energy, fake_energy = energy(torch.stack([real, fake])).mean(dim=1)
        return real_energy + F.relu(0.05 * words - fake_energy)

    @wrap
    def generator_loss(z: Tensor) -> Tensor:
        return energy(generator(z)).mean()

    def learn(turn: int, loss: Tensor) -> Tensor:
        optimizers[turn].zero_grad()
        loss.backward(inputs=optimizers[turn].param_groups[0]["params"])
        optimizers[turn].step()
        return loss.detach()

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        resident.update(batch)  # the first batch brings the bags
        real = resident["bags"][batch["rows"]]
        z = batch["z"] if "z" in batch else torch.randn(2, len(real), 50)
        loss = learn(0, discriminator_loss(real, z[0]))
        learn(1, generator_loss(z[1]))
        return loss, len(real)

    return step


def contrastive(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """InfoNCE between two views of each document, on `embedding_bag`, with fused AdamW."""
    kernel, settings = params["model"]["encoder"]["kernel"].requires_grad_(), config.optimizer
    betas, temperature = (settings.beta1, 0.999), config.model.temperature
    optimizer = torch.optim.AdamW(
        [kernel], settings.learning_rate, betas, weight_decay=settings.weight_decay, fused=True
    )

    @wrap
    def mean_loss(codes: Tensor) -> Tensor:
        first, second = F.normalize(codes - codes.mean(dim=0)).unflatten(0, (-1, 2)).unbind(1)
        logits, own = first @ second.t() / temperature, torch.arange(len(first))
        return (F.cross_entropy(logits, own) + F.cross_entropy(logits.t(), own)) / 2

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        terms, values = batch["terms"].flatten(0, 1), batch["values"].flatten(0, 1)
        loss = mean_loss(F.embedding_bag(terms, kernel, mode="sum", per_sample_weights=values))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach(), len(batch["terms"])

    return step
