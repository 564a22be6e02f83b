"""GPT-2's design, on `scaled_dot_product_attention`, with one matmul for query, key and value."""

from typing import Any

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.head import Step, Wrap
from benchmarks.pytorch.layers import layer_norm, linear
from benchmarks.pytorch.optimizer import make_update


class GPT(nn.Module):
    """Gives the vectors that meet the output embedding."""

    def __init__(self, config: ConfigDict, params: dict[str, Any]) -> None:
        super().__init__()
        self.embedding = nn.Parameter(params["embedding"])
        self.positions = nn.Parameter(params["positions"])
        layers = range(config.model.layers)
        self.layers = nn.ModuleList(_Layer(config, params[f"layer_{i}"]) for i in layers)
        self.norm, self.dropout = layer_norm(params["norm"]), config.dropout.input

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, T, D], from [B, T] tokens."""
        x = F.embedding(tokens, self.embedding)
        if self.dropout:
            x = x * F.dropout(x.new_ones(len(x), 1, x.shape[2]), self.dropout)
        x = x + self.positions[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x)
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

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(self.norms[0](x)).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + F.dropout(self.output(y.transpose(1, 2).flatten(2)), self.dropout)
        y = self.contract(F.gelu(self.expand(self.norms[1](x)), approximate="tanh"))
        return x + F.dropout(y, self.dropout)


def training(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """One step, with the adversary's margin, clipping and a fused optimiser."""
    model, margin = GPT(config, params), config.adversary.margin
    update = make_update(model, config)
    wrap.layers(model.layers)

    @wrap
    def mean_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(hidden, model.embedding)
        if margin:
            logits.scatter_add_(1, targets, torch.full_like(targets, -margin, dtype=logits.dtype))
        return F.cross_entropy(logits, targets[:, 0])

    def step(batch: dict[str, Any]) -> tuple[Tensor, int]:
        loss = mean_loss(model(batch["inputs"]).flatten(0, 1), batch["targets"].reshape(-1, 1))
        loss.backward()
        update(batch["rate_scale"])
        return loss.detach(), batch["targets"].numel()

    return step
