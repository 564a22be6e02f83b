"""AWD-LSTM and the Mixture of Softmaxes, on `nn.LSTM`. Time is the first axis."""

from typing import Any

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.head import Step, Wrap, logits, shift
from benchmarks.pytorch.optimizer import make_update

State = list[tuple[Tensor, ...]]

_MAX_RATIO, _MAX_GAIN = 4000.0, 30.0  # dynamic evaluation's bounds, for the mean over 5 tokens
_PIECES = 3  # of a mixture's logits, as its authors have, which halves the memory
_LSTM_NAMES = {
    "weight_ih_l0": "input",
    "weight_hh_l0": "recurrent",
    "bias_ih_l0": "input_bias",
    "bias_hh_l0": "recurrent_bias",
}


class LanguageModel(nn.Module):
    """Gives a window's mean loss. Dropout, the adversary and the penalties act in training only."""

    def __init__(self, config: ConfigDict, params: dict[str, Any]) -> None:
        super().__init__()
        self.rates, self.penalty = config.dropout.to_dict(), config.penalty.to_dict()
        self.alpha, self.noise = config.adversary.alpha, config.adversary.input_noise
        self.experts = config.model.experts
        self.own = nn.ParameterDict({k: x for k, x in params.items() if "layer" not in k})
        self.layers = nn.ModuleList()
        for index, size in enumerate(config.model.layer_sizes):
            ours = params[f"layer_{index}"]
            self.layers.append(nn.LSTM(len(ours["input"]), size))
            self.layers[-1].load_state_dict({k: ours[name].t() for k, name in _LSTM_NAMES.items()})

    def initial_state(self, rows: int) -> State:
        """Zeros."""
        return [tuple(torch.zeros(2, 1, rows, layer.hidden_size)) for layer in self.layers]

    def forward(
        self, inputs: Tensor, targets: Tensor, state: State, negatives: Any = None
    ) -> tuple[Tensor, State]:
        """The loss of [T, B] tokens, and the state after them."""
        embedding, rates, new_state = self.own["embedding"], self.rates, []
        x = F.embedding(inputs, embedding)
        if self.training:
            x = x * F.dropout(torch.ones(len(embedding), 1), rates["word"])[inputs]
        if self.training and self.noise:
            x = x + self.noise * torch.randn_like(x)
        for index, layer in enumerate(self.layers):
            x = self._locked(x, rates["hidden" if index else "input"])
            dropped = F.dropout(layer.weight_hh_l0, rates["recurrent"], self.training)
            x, after = torch.func.functional_call(
                layer, {"weight_hh_l0": dropped}, (x, state[index])
            )
            new_state.append(tuple(part.detach() for part in after))
        output = self._locked(x, rates["output"])
        if negatives:
            loss = self._sampled(output.flatten(0, 1), targets.flatten(), **negatives)
        else:
            loss = self._cross_entropy(output, targets.flatten())
        if self.training:
            loss = loss + self.penalty["activation"] * output.square().mean()
            loss = loss + self.penalty["temporal"] * x.diff(dim=0).square().mean()
        return loss, new_state

    def _cross_entropy(self, x: Tensor, targets: Tensor) -> Tensor:
        own, alpha = self.own, self.alpha * self.training
        head = own["embedding"], own["output_bias"]
        if self.experts == 1:
            return F.cross_entropy(logits(x.flatten(0, 1), *head, targets, alpha), targets)
        hidden = torch.tanh(F.linear(x, own["latent"].t(), own["latent_bias"]))
        hidden = self._locked(hidden, self.rates["latent"]).reshape(-1, head[0].shape[1])
        targets = targets.repeat_interleave(self.experts)
        pieces = zip(hidden.chunk(_PIECES), targets.chunk(_PIECES), strict=True)
        losses = torch.cat(
            [F.cross_entropy(logits(h, *head, t, alpha), t, reduction="none") for h, t in pieces]
        )
        log_prior = F.log_softmax(x.flatten(0, 1) @ own["prior"], dim=1)
        return -torch.logsumexp(log_prior - losses.view_as(log_prior), dim=1).mean()

    def _sampled(self, x: Tensor, targets: Tensor, ids: Tensor, log_chances: Tensor) -> Tensor:
        embedding, bias = self.own["embedding"], self.own["output_bias"]
        vectors = F.embedding(targets, embedding)
        own = (vectors * x).sum(dim=1) + bias[targets] + shift(x, vectors, self.alpha)
        others = F.linear(x, F.embedding(ids, embedding), bias[ids] - log_chances)
        others = others.masked_fill_(ids == targets[:, None], -torch.inf).logsumexp(dim=1)
        return F.softplus(others - own).mean()

    def _locked(self, x: Tensor, rate: float) -> Tensor:
        return x * F.dropout(x.new_ones(x.shape[1:]), rate) if self.training else x


def training(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """One step, with micro-batches, clipping and a fused optimiser."""
    model = LanguageModel(config, params)
    forward = wrap(model.forward)
    update = make_update(model, config)
    pieces = torch.arange(config.batch_size).split(config.micro_batch_size or config.batch_size)
    states = [model.initial_state(len(rows)) for rows in pieces]

    def step(batch: dict[str, Any]) -> tuple[Tensor, int]:
        mean = torch.zeros(())
        for index, rows in enumerate(pieces):
            window = batch["inputs"][rows].t(), batch["targets"][rows].t()
            loss, states[index] = forward(*window, states[index], batch.get("negatives"))
            loss = loss * len(rows) / config.batch_size
            loss.backward()
            mean += loss.detach()
        update(batch["rate_scale"])
        return mean, batch["targets"].numel()

    return step


def dynamic(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """One window of dynamic evaluation, with the update's factors worked out beforehand."""
    model, settings = LanguageModel(config, params).eval(), config.dynamic
    model.layers.train()  # cuDNN has no backward pass otherwise
    forward, weights, state = wrap(model.forward), list(model.parameters()), model.initial_state(1)
    trained = [w.detach().clone() for w in weights]
    statistics = [w.abs() / 100 for w in trained]
    typical = torch.stack([r.mean() for r in statistics]).mean()
    pulls = [(settings.decay * r / typical).clamp(max=1) for r in statistics]
    divisors = [r + settings.floor for r in statistics]

    @wrap
    def update(gradients: list[Tensor]) -> None:
        ratios = [
            x.clamp_(-_MAX_RATIO, _MAX_RATIO) for x in torch._foreach_div(gradients, divisors)
        ]
        products = [g.flatten() @ x.flatten() for g, x in zip(gradients, ratios, strict=True)]
        gain = settings.rate * torch.stack(products).sum()
        torch._foreach_mul_(ratios, settings.rate * _MAX_GAIN / gain.clamp(min=_MAX_GAIN))
        torch._foreach_lerp_(weights, trained, pulls)
        torch._foreach_sub_(weights, ratios)

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        nonlocal state
        loss, state = forward(batch["inputs"].t(), batch["targets"].t(), state)
        gradients = list(torch.autograd.grad(loss, weights))
        with torch.no_grad():
            update(gradients)
        return loss.detach(), batch["targets"].numel()

    return step
