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
_MIXTURE_ROWS = 3  # whose logits are held at once
_LSTM_NAMES = {
    "weight_ih_l0": "input",
    "weight_hh_l0": "recurrent",
    "bias_ih_l0": "input_bias",
    "bias_hh_l0": "recurrent_bias",
}


class LanguageModel(nn.Module):
    """Dropout, the adversary and the penalties act in training only."""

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

    def forward(self, inputs: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """The last layer's output for [T, B] tokens, its penalties, and the state after them."""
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
        penalty = x.new_zeros(())
        if self.training:
            penalty = penalty + self.penalty["activation"] * output.square().mean()
            penalty = penalty + self.penalty["temporal"] * x.diff(dim=0).square().mean()
        return output, penalty, new_state

    def cross_entropy(self, x: Tensor, targets: Tensor, negatives: Any = None) -> Tensor:
        """The mean loss, with a sampled softmax if there are `negatives`."""
        if negatives:
            return self._sampled(x.flatten(0, 1), targets, **negatives)
        own, alpha = self.own, self.alpha * self.training
        head = own["embedding"], own["output_bias"]
        if self.experts == 1:
            return F.cross_entropy(logits(x.flatten(0, 1), *head, targets, alpha), targets)
        hidden = torch.tanh(F.linear(x, own["latent"].t(), own["latent_bias"]))
        hidden = self._locked(hidden, self.rates["latent"]).reshape(-1, head[0].shape[1])
        targets = targets.repeat_interleave(self.experts)
        losses = F.cross_entropy(logits(hidden, *head, targets, alpha), targets, reduction="none")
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
    """One step, with clipping and a fused optimiser."""
    model = LanguageModel(config, params)
    forward, cross_entropy = wrap(model.forward), wrap(model.cross_entropy)
    update, state = make_update(model, config), model.initial_state(config.batch_size)
    rows = _MIXTURE_ROWS if model.experts > 1 else config.batch_size

    def step(batch: dict[str, Any]) -> tuple[Tensor, int]:
        nonlocal state
        output, penalty, state = forward(batch["inputs"].t(), state)
        total, gradients = penalty.detach().float(), []
        for x, targets in zip(output.split(rows, 1), batch["targets"].split(rows), strict=True):
            x = x.detach().requires_grad_()
            loss = cross_entropy(x, targets.t().flatten(), batch.get("negatives"))
            loss = loss * len(targets) / config.batch_size
            loss.backward()
            total = total + loss.detach()
            gradients.append(x.grad)
        torch.autograd.backward([output, penalty], [torch.cat(gradients, 1), None])
        update(batch["rate_scale"])
        return total, batch["targets"].numel()

    return step


def dynamic(config: ConfigDict, params: dict[str, Any], wrap: Wrap) -> Step:
    """One window of dynamic evaluation, with the update's factors worked out beforehand."""
    model, settings = LanguageModel(config, params).eval(), config.dynamic
    model.layers.train()  # cuDNN has no backward pass otherwise
    forward, cross_entropy = wrap(model.forward), wrap(model.cross_entropy)
    weights, state = list(model.parameters()), model.initial_state(1)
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
        output, _, state = forward(batch["inputs"].t(), state)
        loss = cross_entropy(output, batch["targets"][0])
        gradients = list(torch.autograd.grad(loss, weights))
        with torch.no_grad():
            update(gradients)
        return loss.detach(), batch["targets"].numel()

    return step
