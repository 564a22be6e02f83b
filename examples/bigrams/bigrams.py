"""A task that predicts each byte of a file from the byte before, and its config."""

from pathlib import Path

import jax
import numpy as np
import optax

from adv_core import Objective, Run, Task
from adv_core.config import NOT_NEGATIVE, SHARED_RULES, check_values, shared_config
from adv_core.loop import Check, Phase
from adv_core.state import Aux, Batch, ModelState
from adv_core.storage import digest
from adv_lm.losses import adversarial_cross_entropy, relative_epsilon


def get_config(variant=""):
    config = shared_config("bigrams")
    config.update(alpha=0.005, steps=300)
    return config.lock()


def byte_losses(params, pairs, alpha):
    hidden, embedding, targets = params["input"][pairs[:, 0]], params["output"], pairs[:, 1]
    epsilon = relative_epsilon(hidden, embedding, targets, alpha=alpha)
    return adversarial_cross_entropy(hidden, embedding, targets, epsilon)


class BigramsRun(Run):
    def follow(self, text):
        """The likeliest byte after the text."""
        hidden = self.params["input"][text.encode()[-1]]
        return {"byte": int(np.argmax(self.params["output"] @ hidden))}


class Bigrams(Task):
    run_class = BigramsRun
    default_config = staticmethod(get_config)

    @staticmethod
    def check_config(config):
        check_values(config, SHARED_RULES | {"alpha": NOT_NEGATIVE})

    def __init__(self, config, data_dir, vocabulary_from):
        path = Path(config.data.path)
        text = np.fromfile(path, np.uint8).astype(np.int32)
        pairs = np.stack([text[:-1], text[1:]], axis=1)
        self.config, (self.valid, self.train) = config, np.split(pairs, [len(pairs) // 10])
        self.data_fingerprint, self.summary = digest([path]), f"{len(text):,} bytes."

    def save_vocabulary(self, folder):
        """Bytes need none."""

    def initial(self, key):
        tables = 0.1 * jax.random.normal(key, (2, 256, 16))
        return {"input": tables[0], "output": tables[1]}, ModelState()

    def loss(self, params, state, batch, key):
        """A total and a count, never a mean, and with no weight on padding rows."""
        losses = byte_losses(params, batch.rows["pairs"], self.config.alpha)
        return (losses * batch.is_real).sum(), Aux(batch.is_real.sum(), state, {})

    def batch_at(self, step):
        """It depends on the seed and the step alone, so a run resumes exactly."""
        random = np.random.default_rng([self.config.seed, step])
        return Batch({"pairs": random.choice(self.train, self.config.batch_size)})

    def recipe(self, fit):
        phase = Phase(
            name="train",
            unit="bytes",
            objectives=[Objective(self.loss, optax.adam(0.01))],
            batch_at=self.batch_at,
            next_check=lambda step: 100 * (step // 100 + 1),
            validate=self.validate,
            last_step=lambda progress: self.config.steps,
        )
        fit(phase)

    def validate(self, params):
        loss = float(byte_losses(params, self.valid, 0.0).mean())
        return Check(score=loss, metrics={"valid_loss": loss})

    def results(self, run, finished):
        return self.validate(run.params).metrics | {"partial": False}
