"""Times `configs/llama.py` on a table of prompts and answers: training, and greedy answers.

    python -m benchmarks.chats e2e/train.csv mr ref

`benchmarks.pytorch.chats` takes the same arguments, and times `transformers` with `peft`.
"""

import json
import sys
import time
from typing import Any, cast

import jax
import numpy as np

from adv_core import load_config
from adv_core.plan import checked_config, make_plan
from adv_core.state import Batch, ModelState, TrainState
from adv_core.workdir.folder import RunFolder
from adv_lm.language.sampling import Sampler, sample
from benchmarks.chat_cases import NEW_TOKENS, ROUNDS, prompts_of, read_chats

_STEPS = 3


def main() -> None:
    """Prints each round's examples a second, and tokens a second at batch 1 and 16."""
    path, prompt_column, response_column = sys.argv[1:]
    config = load_config("llama")
    config.data.update(path=path, prompt_column=prompt_column, response_column=response_column)
    plan = make_plan(checked_config(config), RunFolder("runs/no-such-run"), None)
    phases: list[Any] = []
    plan.task.recipe(phases.append)
    (phase,), task = phases, cast(Any, plan.task)
    assert plan.starting_weights
    params, model_state = plan.starting_weights(), ModelState()
    trained, frozen = phase.split(jax.device_put(params))
    state = TrainState.create(jax.random.key(0), trained, model_state, phase.objectives)
    state = jax.device_put(state.replace(frozen=frozen), phase.layout(config).replicated)
    del params, frozen

    dispatch, rates = phase.compile(plan.config), []
    steps = max(_STEPS, phase.steps_per_dispatch)
    for first in range(0, (1 + ROUNDS) * steps, steps):  # the first round compiles
        start = time.perf_counter()
        batches = [phase.batch_at(step) for step in range(first, first + steps)]
        for index in range(0, steps, phase.steps_per_dispatch):
            state, fetch = dispatch(state, batches[index : index + phase.steps_per_dispatch])
        fetch()
        rates.append(sum(map(_chats_in, batches)) / (time.perf_counter() - start))
    print(json.dumps({"examples_per_second": rates[1:]}), flush=True)

    chat_model, params = task.chat_model, state.frozen | state.params
    ids = chat_model.template.encode_prompts(prompts_of(read_chats(*sys.argv[1:])))
    for rows in (1, 16):
        rates, randoms = [], [np.random.default_rng(0)] * rows
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            sample(chat_model.model, params, ids[:rows], NEW_TOKENS, Sampler(0), randoms)
            rates.append(rows * NEW_TOKENS / (time.perf_counter() - start))
        print(json.dumps({"batch": rows, "tokens_per_second": rates[1:]}), flush=True)


def _chats_in(batch: Batch) -> int:
    segments, weights = batch.rows["segments"], batch.rows["weights"]
    return sum(len(set(own[scored > 0])) for own, scored in zip(segments, weights, strict=True))


if __name__ == "__main__":
    main()
