"""Each case's program: the first phase's step at the config's sizes, on made-up data."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from adv_core.config import find_task, load_config, with_overrides
from adv_core.devices import backend
from adv_core.loop import Phase
from adv_core.state import Batch, TrainState
from adv_core.step import make_step
from adv_core.task import Task
from adv_core.training import checked_config
from adv_lm.language.data.corpora import PUBLISHED
from adv_lm.nmt.config import batch_rows
from benchmarks.accelerator.cases import LARGE_LOSS
from benchmarks.ours import loss_and_gradient
from benchmarks.workloads import HEAD_TOKENS

LOSSES = {"loss": "ours", "optax_loss": "optax", "large_loss": "ours"}

# Llama 3 8B's shape, with one row of 4,096 tokens for each device.
_LLAMA_8B = {
    "model.embedding_size": 4096,
    "model.layers": 32,
    "model.heads": 32,
    "model.key_value_heads": 8,
    "model.feed_forward": 14_336,
    "model.tied": False,
    "model.context": 4096,
    "window.length": 4096,
}
LARGE = {"llama_8b": _LLAMA_8B | {"lora.rank": 0}, "llama_8b_lora": _LLAMA_8B}

_LLAMA_3_TOKENS = 128_256
_GPT2_TOKENS, _SUBWORDS_OF_A_BOOK, _GLOVERS_WORDS = 50_257, 1300, 2000
_ENCODER_WIDTH = 384


def config_of(case: str, devices: int = 1) -> ConfigDict:
    """A case's config, checked. The losses have the sizes of `wt2_awd`'s."""
    name, *settings = case.split(",")
    if name in LARGE:
        config = load_config("llama")
        config.update_from_flattened_dict(LARGE[name] | {"batch_size": devices})
    else:
        config = load_config("wt2_awd" if name in LOSSES else name)
    return checked_config(with_overrides(config, dict(x.partition("=")[::2] for x in settings)))


def compile_case(
    case: str, config: ConfigDict, gpus: list[jax.Device], memory: float
) -> tuple[jax.stages.Compiled, dict[str, Any]]:
    """The program for these devices, and how its batch is divided."""
    name = case.partition(",")[0]
    if name in LOSSES:
        with _compiling_for(gpus[:1], memory):
            return _compile_loss(config, name, gpus[0]), {}
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, ADVTEXT_CACHE=f"{folder}/cache"):
            task = _task_on_made_up_data(config, Path(folder))
        with _compiling_for(gpus, memory):
            return _compile_step(task, config)


@contextlib.contextmanager
def _compiling_for(gpus: list[jax.Device], memory: float) -> Iterator[None]:
    """Makes every choice as if for these devices, which JAX can compile for but need not have."""
    with (
        mock.patch.multiple(backend, devices=lambda: gpus, memory_limit=lambda: memory),
        mock.patch.object(jax, "default_backend", return_value=gpus[0].platform),
        jax.default_device(gpus[0].platform),
    ):
        yield


def _compile_step(task: Task, config: ConfigDict) -> tuple[jax.stages.Compiled, dict[str, Any]]:
    phases: list[Phase] = []
    task.recipe(phases.append)
    phase = phases[0]
    layout = phase.layout(config)

    def initial() -> TrainState:
        key = jax.random.key(0)
        params, model_state = task.initial(key)
        trained, frozen = phase.split(params)
        state = TrainState.create(key, trained, model_state, phase.objectives)
        return state.replace(frozen=optax.tree.cast(frozen, jnp.bfloat16))  # as published

    state = jax.eval_shape(initial)
    batch = layout.pad(_full(phase.batch_at(0), config))._replace(resident=phase.resident)
    arguments = _placed(state, layout.shardings(state)), _placed(batch, layout.batch_shardings)
    step: Any = make_step(phase.objectives, layout)
    compiled = step.lower(*arguments).compile(phase.options)
    rows = len(batch.row_ids)
    return compiled, {
        "micro_batches": layout.micro_batches(rows // layout.mesh.size),
        "padding_rows": round(1 - float(batch.is_real.mean()), 3),
    }


def _compile_loss(config: ConfigDict, name: str, gpu: jax.Device) -> jax.stages.Compiled:
    tokens, width, dtype = HEAD_TOKENS, config.model.embedding_size, jnp.float32
    words = PUBLISHED[config.data.name].vocab_size
    if name == "large_loss":
        (tokens, width, words), dtype = LARGE_LOSS, jnp.bfloat16
    shapes = {"hidden": (tokens, width), "embedding": (words, width), "output_bias": (words,)}
    spec = functools.partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(gpu))
    inputs = {key: spec(shape, dtype) for key, shape in shapes.items()}
    function = loss_and_gradient(config, LOSSES[name])
    return function.lower(inputs, spec([tokens], jnp.int32)).compile()


def _task_on_made_up_data(config: ConfigDict, folder: Path) -> Task:
    """The real task. The softmax models then get their real vocabulary's size."""
    data, random = config.data, np.random.default_rng(0)
    words = [f"w{n}" for n in range(_GLOVERS_WORDS if data.get("vocabulary") else 20_000)]
    lines = [" ".join(row) for row in random.choice(words, size=(3000, 100))]
    vocab_size = None
    if config.task == "lstm":
        vocab_size = _GPT2_TOKENS if config.model.pretrained else _SUBWORDS_OF_A_BOOK
        vocab_size = PUBLISHED[data.name].vocab_size if data.name in PUBLISHED else vocab_size
        if config.model.body == "llama":
            vocab_size = _LLAMA_3_TOKENS
        config.model.pretrained = ""  # the config has that model's sizes
        config.window.variable = False
    elif config.task == "translation":
        vocab_size, lines = (
            data.subwords,
            ["source\ttarget", *(f"{x[:12]}\t{x[-12:]}" for x in lines)],
        )
        data.format = "tsv"
    else:
        data.vocabulary = ""
        if config.model.encoder:  # given vectors stand in, which need no extra and no download
            config.model.encoder = ""
            data.update(format="jsonl", vector_column="vector")
            vectors = random.normal(size=(len(lines), _ENCODER_WIDTH)).round(2).tolist()
            pairs = zip(lines, vectors, strict=True)
            lines = [json.dumps({"text": text, "vector": vector}) for text, vector in pairs]
    (folder / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    data.update(name="", path=str(folder / "text.txt"))
    task: Any = find_task(config.task)(config, None, None)
    if vocab_size:
        task.model = task.model.clone(vocab_size=vocab_size)
        task._twins_V = np.arange(vocab_size)  # the row that each of a translator's starts from
    return task


def _full(batch: Batch, config: ConfigDict) -> Batch:
    """The batch with as many rows as a large corpus gives it."""
    if config.task != "translation":
        return batch
    rows = batch_rows(config)
    return batch._replace(rows=jax.tree.map(lambda x: np.resize(x, (rows, x.shape[1])), batch.rows))


def _placed(tree: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        tree,
        jax.tree.broadcast(shardings, tree),
    )
