"""The translator, on `scaled_dot_product_attention`. A row is a sentence, padded by −1."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.head import Step, Wrap, logits
from benchmarks.pytorch.layers import layer_norm, linear
from benchmarks.pytorch.optimizer import make_update

_BOS = 2


class Transformer(nn.Module):
    """Gives the vectors that meet the output embedding."""

    def __init__(self, config: ConfigDict, params: dict[str, Any]) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Parameter(params["embedding"]), config.dropout
        self.encoder, self.decoder = (
            nn.ModuleList(_Layer(config, params[f"{side}_{i}"]) for i in range(config.model.layers))
            for side in ("encoder", "decoder")
        )
        self.encoder_norm, self.decoder_norm = (
            layer_norm(params[name]) if name in params else nn.Identity()
            for name in ("encoder_norm", "decoder_norm")
        )
        width, positions = config.model.width, torch.arange(config.data.max_length)
        angles = positions[:, None] * 10_000.0 ** (-torch.arange(0, width, 2) / width)
        self.positions = torch.cat([angles.sin(), angles.cos()], dim=1)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """[B, T, D] the vector that predicts each target token."""
        is_source, memory = (source >= 0)[:, None, None], self._embed(source)
        for layer in self.encoder:
            memory = layer(memory, None, is_source)
        memory = self.encoder_norm(memory)
        x = self._embed(F.pad(target[:, :-1], (1, 0), value=_BOS))
        for layer in self.decoder:
            x = layer(x, memory, is_source)
        return self.decoder_norm(x)

    def _embed(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens.clamp(min=0), self.embedding) * math.sqrt(self.embedding.shape[1])
        return F.dropout(x + self.positions[: tokens.shape[1]], self.dropout)


class _Layer(nn.Module):
    def __init__(self, config: ConfigDict, params: dict[str, Any]) -> None:
        super().__init__()
        self.dropout, self.pre_norm = config.dropout, config.model.pre_norm
        heads = config.model.heads
        parts = [part for part in ("own", "source") if part in params]
        self.attention = nn.ModuleDict({part: _Attention(params[part], heads) for part in parts})
        self.norm = nn.ModuleDict(
            {p: layer_norm(params[f"norm_{p}"]) for p in (*parts, "feed_forward")}
        )
        self.expand, self.contract = linear(params["expand"]), linear(params["contract"])

    def forward(self, x: Tensor, memory: Tensor | None, is_source: Tensor) -> Tensor:
        y = self._enter("own", x)
        y = self.attention["own"](y, y, is_source if memory is None else None)
        x = self._leave("own", x, y)
        if memory is not None:
            y = self.attention["source"](self._enter("source", x), memory, is_source)
            x = self._leave("source", x, y)
        y = self.contract(F.relu(self.expand(self._enter("feed_forward", x))))
        return self._leave("feed_forward", x, y)

    def _enter(self, part: str, x: Tensor) -> Tensor:
        return self.norm[part](x) if self.pre_norm else x

    def _leave(self, part: str, x: Tensor, y: Tensor) -> Tensor:
        x = x + F.dropout(y, self.dropout)
        return x if self.pre_norm else self.norm[part](x)


class _Attention(nn.Module):
    def __init__(self, params: dict[str, Any], heads: int) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.ModuleDict({k: linear(p) for k, p in params.items()})

    def forward(self, x: Tensor, seen: Tensor, mask: Tensor | None) -> Tensor:
        """With no mask, it is causal."""
        query, key, value = (
            self.project[name](y).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for name, y in (("query", x), ("key", seen), ("value", seen))
        )
        y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.project["output"](y.transpose(1, 2).flatten(2))


def training(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """One step, with any R-Drop. Padding is dropped before the output layer."""
    model, alpha = Transformer(config, params), config.adversary.alpha
    update, smoothing, r_drop = make_update(model, config), config.label_smoothing, config.r_drop
    wrap.layers([*model.encoder, *model.decoder])

    @wrap
    def mean_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        perturbed = logits(hidden, model.embedding, None, targets, alpha)
        if not r_drop:
            return F.cross_entropy(perturbed, targets, label_smoothing=smoothing)
        log_p = F.log_softmax(perturbed.float(), dim=1)
        loss = (1 - smoothing) * F.nll_loss(log_p, targets) - smoothing * log_p.mean()
        first, second = log_p.chunk(2)
        divergences = ((first.exp() - second.exp()) * (first - second)).sum(dim=1)
        return loss + r_drop / 4 * divergences.mean()

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        passes = 2 if r_drop else 1
        source, target = (batch[side].repeat(passes, 1) for side in ("source", "target"))
        targets = target[target >= 0]
        loss = mean_loss(model(source, target)[target >= 0], targets)
        loss.backward()
        update(1.0)
        return loss.detach(), len(targets) // passes

    return step
