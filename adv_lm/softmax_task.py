"""The base class of the language-model and translation tasks."""

import math
from pathlib import Path

from adv_core.evaluation import Score
from adv_core.loop import Check
from adv_core.task import Task
from adv_lm.adversary_config import radius_switch
from adv_lm.tokenizers.base import Tokenizer

_MAX_STEPS_PER_DISPATCH, _FLOPS_PER_DISPATCH = 10, 3e11  # a few seconds of a laptop


class SoftmaxTask(Task):
    """A task that predicts a tokenizer's tokens with the adversarial softmax."""

    tokenizer: Tokenizer
    adversary_switch = staticmethod(radius_switch)

    def save_vocabulary(self, folder: Path) -> None:
        self.tokenizer.save(folder)

    def loss_limit(self, first_loss: float) -> float:
        """A training loss well above an untrained model's, which is about ln V."""
        return 1.2 * max(first_loss, math.log(len(self.tokenizer)))


def steps_per_dispatch(flops: float) -> int:
    """Several for a short step of one shape. They then share their temporary buffers."""
    return max(1, min(_MAX_STEPS_PER_DISPATCH, int(_FLOPS_PER_DISPATCH / flops)))


def validation_of(score: Score, **more: float) -> Check:
    """A validation that ranks weights by their loss, and logs it with its perplexity and `more`."""
    metrics = {"loss": score.loss, "perplexity": score.perplexity, **more}
    return Check(score.loss, {f"valid_{name}": value for name, value in metrics.items()})
