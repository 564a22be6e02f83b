"""The adversarial softmax, on `F.cross_entropy`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[dict[str, Any]], tuple[Tensor, Any]]  # a batch → its mean loss, and its count


class Wrap(NamedTuple):
    """Compiles a forward pass, and sets its precision."""

    device: str
    is_half: bool
    compiles: bool
    is_dynamic: bool  # whether the batches' shapes vary

    def __call__(self, forward: Any) -> Any:
        if self.compiles:
            forward = torch.compile(forward, dynamic=self.is_dynamic or None)
        return torch.autocast(self.device, torch.bfloat16, enabled=self.is_half)(forward)

    def layers(self, layers: Iterable[Any]) -> None:
        """Wraps each layer. They then share one program, which compiles far sooner than all."""
        for layer in layers:
            layer.forward = self(layer.forward)


def logits(
    hidden_ND: Tensor, embedding_VD: Tensor, bias: Tensor | None, targets_N: Tensor, alpha: float
) -> Tensor:
    """[N, V] logits, with the target's lowered by ε‖h‖ where w·h > 0."""
    logits_NV = F.linear(hidden_ND, embedding_VD, bias)
    if not alpha:
        return logits_NV
    shift_N = shift(hidden_ND, embedding_VD.detach()[targets_N], alpha).to(logits_NV.dtype)
    return logits_NV.scatter_add_(1, targets_N[:, None], shift_N[:, None])


def shift(hidden_ND: Tensor, vectors_ND: Tensor, alpha: float) -> Tensor:
    """[N] what the adversary adds to the logits of the targets that have these vectors."""
    with torch.no_grad():
        is_ahead_N = torch.linalg.vecdot(vectors_ND, hidden_ND) > 0
        epsilon_N = alpha * vectors_ND.norm(dim=1) * is_ahead_N
    return -epsilon_N * hidden_ND.norm(dim=1)


def alone(config: Any, params: dict[str, Tensor], wrap: Wrap) -> Step:
    """The summed loss and its gradient's norm, with no model below it."""
    weights, alpha = [params[k].requires_grad_() for k in params], config.adversary.alpha

    @wrap
    def total(hidden: Tensor, targets: Tensor) -> Tensor:
        perturbed = logits(hidden, params["embedding"], params["output_bias"], targets, alpha)
        return F.cross_entropy(perturbed, targets, reduction="sum")

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        hidden = batch["hidden"].requires_grad_()
        loss = total(hidden, batch["targets"])
        gradients = torch.autograd.grad(loss, [hidden, *weights])
        # By rows first: one float32 norm over millions of values is off in its fourth digit.
        norm = torch.nn.utils.get_total_norm([x.norm(dim=-1) for x in gradients])
        return torch.stack([loss.detach(), norm]), len(hidden)

    return step
