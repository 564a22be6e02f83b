"""GPT-2's design, on `scaled_dot_product_attention`, with one matmul for query, key and value."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.head import Step, Wrap
from benchmarks.pytorch.layers import layer_norm, linear
from benchmarks.pytorch.optimizer import clipped_update


class GPT(nn.Module):
    """Gives the vectors that meet the output embedding."""

    def __init__(self, config: ConfigDict, params: dict[str, Any]) -> None:
        super().__init__()
        self.embedding = nn.Parameter(params["embedding"])
        self.positions = nn.Parameter(params["positions"])
        layers = range(config.model.layers)
        self.layers = nn.ModuleList(_Layer(config, params[f"layer_{i}"]) for i in layers)
        self.norm, self.dropout = layer_norm(params["norm"]), config.dropout.input

    def forward(self, tokens: Tensor, position: Tensor | None = None) -> Tensor:
        """[B, T, D] for whole rows or, from the layers' caches, for one token at `position`."""
        x = F.embedding(tokens, self.embedding)
        if self.training and self.dropout:
            x = x * F.dropout(x.new_ones(len(x), 1, x.shape[2]), self.dropout)
        x = x + (
            self.positions[: tokens.shape[1]] if position is None else self.positions[position]
        )
        for layer in self.layers:
            x = layer(x, position)
        return self.norm(x)


class _Layer(nn.Module):
    def __init__(self, config: ConfigDict, params: dict[str, Any]) -> None:
        super().__init__()
        own, self.heads, self.dropout = params["own"], config.model.heads, config.dropout.hidden
        parts = [own[name] for name in ("query", "key", "value")]
        biases = [part.get("bias", torch.zeros_like(own["query"]["bias"])) for part in parts]
        kernel = torch.cat([part["kernel"] for part in parts], dim=1)
        self.project = linear({"kernel": kernel, "bias": torch.cat(biases)})
        self.output = linear(own["output"])
        self.expand, self.contract = linear(params["expand"]), linear(params["contract"])
        self.norms = nn.ModuleList(layer_norm(params[f"norm_{p}"]) for p in ("own", "feed_forward"))
        shape = 1, self.heads, config.window.length, len(kernel) // self.heads
        self.keys, self.values = torch.zeros(shape), torch.zeros(shape)

    def forward(self, x: Tensor, position: Tensor | None) -> Tensor:
        parts = self.project(self.norms[0](x)).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        if position is None:
            y = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            self.keys.index_copy_(2, position, key)
            self.values.index_copy_(2, position, value)
            mask = torch.arange(self.keys.shape[2]) <= position[:, None]
            y = F.scaled_dot_product_attention(query, self.keys, self.values, mask)
        x = x + F.dropout(self.output(y.transpose(1, 2).flatten(2)), self.dropout, self.training)
        y = self.contract(F.gelu(self.expand(self.norms[1](x)), approximate="tanh"))
        return x + F.dropout(y, self.dropout, self.training)


def training(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """One step, with the adversary's margin, clipping and a fused optimiser."""
    model, margin = GPT(config, params), config.adversary.margin
    update = clipped_update(list(model.parameters()), config.optimizer)

    @wrap
    def mean_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        hidden = model(inputs).flatten(0, 1)
        targets = targets.reshape(-1, 1)
        logits = F.linear(hidden, model.embedding)
        logits.scatter_add_(1, targets, torch.full_like(targets, -margin, dtype=logits.dtype))
        return F.cross_entropy(logits, targets[:, 0])

    def step(batch: dict[str, Any]) -> tuple[Tensor, int]:
        loss = mean_loss(batch["inputs"], batch["targets"])
        loss.backward()
        update(batch["rate_scale"])
        return loss.detach(), batch["targets"].numel()

    return step


def sampling(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """Fills one window from a key-value cache, with our noise. Gives each id plus 1."""
    model = GPT(config, params).eval().requires_grad_(False)

    @wrap
    def draw(token: Tensor, position: Tensor, gumbel: Tensor) -> Tensor:
        return (F.linear(model(token, position), model.embedding) + gumbel).argmax(dim=-1)

    @torch.inference_mode()
    def step(batch: dict[str, Any]) -> tuple[Tensor, int]:
        shape = config.window.length, len(model.embedding)
        noise = torch.tensor(np.random.default_rng(batch["seed"]).gumbel(size=shape)).float()
        tokens = [torch.zeros(1, 1, dtype=torch.long)]
        for position, gumbel in zip(torch.arange(len(noise))[:, None], noise, strict=True):
            tokens.append(draw(tokens[-1], position, gumbel))
        return torch.cat(tokens[1:]) + 1, len(noise)

    return step
