"""Measures how far an epoch's last window moves `ptb_awd`'s first validation.

    python -m experiments.last_window

It trains up to that window, and takes the last step again with other lengths and dropout masks.
Each result is a line of docs/results/last_window.jsonl.
"""

from pathlib import Path

import jax
import numpy as np

import adv_core
from adv_core.config import with_overrides
from adv_core.loop import Phase
from adv_core.state import Batch, TrainState
from adv_core.workdir.folder import RunFolder
from adv_lm.language.task import LanguageModelling
from experiments.arms import STUDIES
from experiments.run import RESULTS, record

_WORKDIR = Path("runs", "last_window")
_PUBLIC_LENGTH = 11  # what the published code leaves for its last window, under its seed of 141
_MASKS = 3  # the first is the run's own


def cut(batch: Batch, length: int) -> Batch:
    """The batch with only its first time steps, at the same learning rate."""
    weights_BT = batch.rows["weights"].copy()
    weights_BT[:, length:] = 0
    return batch._replace(
        rows=batch.rows | {"weights": weights_BT},
        shared=batch.shared | {"length": np.int32(length)},
    )


def main() -> None:
    """Trains all but the first epoch's last step, and validates after each form of that step."""
    arm = STUDIES["published"]["ptb_awd"]
    changes = dict(change.split("=") for change in arm.changes.split())
    config = with_overrides(adv_core.load_config(arm.config), changes)
    task = LanguageModelling(config, None, None)
    step = task.windows.first_step(1) - 1
    unscored = {"max_steps": str(step), "max_eval_batches": "1"}
    adv_core.train(with_overrides(config, unscored), _WORKDIR)

    phases: list[Phase] = []
    task.recipe(phases.append)
    (phase,), key = phases, jax.random.key(0)
    like = jax.eval_shape(lambda: TrainState.create(key, *task.initial(key), phase.objectives))
    (RESULTS / "last_window.jsonl").unlink(missing_ok=True)
    dispatch, whole = phase.compile(config), phase.batch_at(step)
    for length in (int(whole.shared["length"]), _PUBLIC_LENGTH):
        for mask in range(_MASKS):
            state = RunFolder(_WORKDIR).checkpoints.restore(step, like)
            # A step draws its masks from its number.
            state, _ = dispatch(state.replace(step=state.step + mask), [cut(whole, length)])
            metrics = task.validate(state.params).metrics
            record("last_window", {"length": length, "mask": mask, **metrics})


if __name__ == "__main__":
    main()
