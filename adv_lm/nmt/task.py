"""The translation task: its data, its one phase of training and its results."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.devices import backend, memory
from adv_core.devices.backend import has_cudnn_attention, matmul_dtype
from adv_core.errors import UserError
from adv_core.loop import Check, Phase
from adv_core.progress import Progress, is_out_of_patience, next_multiple
from adv_core.state import ModelState, Objective, Params
from adv_lm import migrations
from adv_lm.adversary import Adversary
from adv_lm.adversary_config import radius_switch
from adv_lm.data.rows import Rows, TrainingBatches, indices
from adv_lm.nmt import sizes, teacher_forcing
from adv_lm.nmt.capitals import learn_with_twins, ordinary_twins, tie_twins
from adv_lm.nmt.config import FEWEST_SUBWORDS, KEYS, batch_rows, check_config, default_config
from adv_lm.nmt.data import line_kinds
from adv_lm.nmt.data.pairs import Pair
from adv_lm.nmt.data.sources import load_pairs
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.objective import TranslationLoss, make_optimizer
from adv_lm.nmt.report import TranslationReporter
from adv_lm.nmt.run import TranslationRun
from adv_lm.nmt.stand_ins import STAND_INS, with_stand_ins
from adv_lm.nmt.variation import Variation
from adv_lm.softmax import SoftmaxTask, steps_per_dispatch, validation_of
from adv_lm.tokenizers.subwords import Subwords
from adv_lm.transformer.blocks import Architecture

_SAMPLE_SIZE = 10_000  # pairs, from which the sizes and the variation are worked out
_NARROW, _CPU_CACHE_BYTES = 128, 48 << 20
_MIN_TOKENS = 512  # a smaller micro-batch wastes more time than computing each layer again


class Translation(SoftmaxTask):
    """Trains an encoder-decoder Transformer on sentence pairs."""

    tokenizer: Subwords
    run_class = TranslationRun
    reporter_class = TranslationReporter
    keys = KEYS
    migrations = migrations.TRANSLATION
    default_config = staticmethod(default_config)
    check_config = staticmethod(check_config)

    def __init__(
        self, config: ConfigDict, data_dir: Path | None, vocabulary_from: Path | None
    ) -> None:
        self._config, data = config, config.data
        self.dataset = pairs = load_pairs(data, data_dir)
        inherited = Subwords.load(vocabulary_from, data.lowercase) if vocabulary_from else None
        choices = [self._choose_sizes(inherited)] if sizes.leaves_choices(config) else []
        self.tokenizer = inherited or self._learn_subwords()
        train = pairs.encode("train", self.tokenizer)
        if data.max_length is None:
            length = sizes.row_length(train.lengths, config.batch_size)
            choices.append(self.choose(config, {"data.max_length": length}))
        check_config(config)
        self.check_devices(config)
        self.model = Transformer.from_config(config, self.tokenizer)
        self._valid = pairs.encode("valid", self.tokenizer)
        teacher_forcing.check_lengths(self._valid, "the validation split")

        is_empty = train.lengths.min(axis=1) == 1
        is_long = ~is_empty & (train.lengths.max(axis=1) > data.max_length)
        kept = indices(~(is_empty | is_long))
        left_out = (
            f"{is_empty.sum():,} with an empty side, and {is_long.sum():,} with over "
            f"data.max_length={data.max_length} subwords."
        )
        if not len(kept):
            raise UserError(f"No training pair can be used: {left_out}")
        tokens = batch_rows(config) * data.max_length
        self.batches = TrainingBatches(train, kept, data.max_length, tokens, config.seed)
        self._batch_at, self._twins_V = self.batches.batch_at, np.arange(len(self.tokenizer))
        if data.varied:
            variation = Variation(self.tokenizer, self._sample, data.varied, config.seed)
            self._batch_at = functools.partial(variation.batch_at, self.batches)
            self._twins_V = ordinary_twins(self.tokenizer, self._sources)
        self._train, self._kept, self._vocabulary_from = train, kept, vocabulary_from
        self.data_fingerprint, self._counts = pairs.fingerprint, pairs.counts | {"train": len(kept)}
        self.summary = (
            f"{len(kept):,} training, {pairs.counts['valid']:,} validation and "
            f"{pairs.counts['test']:,} test pairs; {len(self.tokenizer):,} subwords; "
            f"{self.batches.steps_per_epoch:,} steps an epoch, "
            f"with {self.batches.padding:.1%} padding."
        )
        self.summary = "\n".join([self.summary, *pairs.notes])
        if pairs.held_out:
            splits = " and ".join(pairs.held_out)
            self.summary += f"\nThe {splits} pairs are held out of {sum(pairs.counts.values()):,}."
        if len(kept) < len(train):
            self.summary += f"\nTraining pairs left out: {len(train) - len(kept):,}; {left_out}"
        if any(choices):
            self.summary += f"\nChosen for this corpus: {', '.join(filter(None, choices))}."
        self._choose_loss((batch_rows(config), data.max_length), config.model.width)

    @staticmethod
    def adversary_switch(config: ConfigDict) -> str:
        return radius_switch(config, best="adversary.margin=0,1.5")

    @staticmethod
    def check_devices(config: ConfigDict) -> None:
        if config.attention == "cudnn" and not _has_cudnn(config):
            raise UserError(
                "attention=cudnn needs bfloat16 on an NVIDIA GPU from Ampere on, heads of a width "
                "that is a multiple of 8 up to 128, and an even data.max_length other than 64, "
                "192, 320 and so on. Set attention=auto."
            )

    def save_vocabulary(self, folder: Path) -> None:
        super().save_vocabulary(folder)
        kinds = line_kinds.common_kinds(self.dataset, self._kept, self._config.data.source)
        if self._vocabulary_from:  # the weights were trained on the parent's lines too
            kinds |= line_kinds.load_kinds(self._vocabulary_from, self.tokenizer)
        line_kinds.save_kinds(folder, kinds)

    def initial(self, key: Array) -> tuple[Params, ModelState]:
        rows = Rows(*jnp.zeros((4, 1, 1), jnp.int32))
        params = self.model.init(key, rows, rows)["params"]
        return {**params, "embedding": params["embedding"][self._twins_V]}, ModelState()

    def recipe(self, fit: Callable[[Phase], None]) -> None:
        config = self._config
        spec = dataclasses.replace(
            self.model.spec,
            dropout=config.dropout,
            input_noise=config.adversary.input_noise,
            dtype=matmul_dtype(config.precision, config.model.width if config.cpu_bfloat16 else 0),
            attention="cudnn" if config.attention != "xla" and _has_cudnn(config) else "xla",
        )
        rematerialise = config.rematerialise
        if rematerialise is None:
            rematerialise = self._rows_that_fit(spec) * config.data.max_length < _MIN_TOKENS
        model = self.model.clone(spec=dataclasses.replace(spec, rematerialise=rematerialise))
        chunk_size = memory.chunk_size(model.vocab_size)
        loss = TranslationLoss(
            model,
            self.token_loss,
            config.label_smoothing,
            chunk_size,
            config.r_drop,
            config.adversary.input_epsilon,
        )
        every = config.validate_every or self.batches.steps_per_epoch
        ending = Ending(config.steps, every, config.averaged_checks, config.patience)
        flops = 6 * _passes(config) * _parameters(config) * config.batch_size
        options = backend.transformer_options()
        if config.model.width <= _NARROW and spec.dtype == jnp.float32:
            options |= backend.small_matmul_options()
        optimizer = tie_twins(make_optimizer(config.optimizer, config.steps), self._twins_V)
        fit(
            Phase(
                name="train",
                unit="tokens",
                objectives=[Objective(loss, optimizer)],
                batch_at=self._batch_at,
                next_check=next_multiple(every),
                validate=self.validate,
                last_step=ending.last_step,
                should_average=ending.should_average,
                steps_per_dispatch=steps_per_dispatch(flops),
                row_size=config.data.max_length,
                max_rows=self._rows_that_fit(model.spec),
                state_bytes=memory.state_bytes(_parameters(config)),
                compiler_options=options,
                loss_limit=self.loss_limit,
                advice=Adversary.of(config).advice,
            )
        )

    def validate(self, params: Params) -> Check:
        length, cap = self._config.data.max_length, self._config.max_eval_batches
        score = teacher_forcing.loss(self.model, params, self._valid, length, cap)
        return validation_of(score)

    def results(self, run: TranslationRun, finished: bool) -> dict[str, Any]:
        metrics = {split: run.evaluate(split=split) for split in ("valid", "test")}
        return {
            **{
                f"{split}_{name}": metrics[split][name]
                for name in ("bleu", "chrf", "tokenised_bleu")
                for split in metrics
                if name in metrics[split]
            },
            **{key: metrics["test"][key] for key in ("bleu_signature", "chrf_signature")},
            **self.validate(run.params).metrics,
            "pairs": self._counts,
            "partial": any(one["partial"] for one in metrics.values()),
        }

    @functools.cached_property
    def _sample(self) -> list[Pair]:
        return list(self.dataset.sample(_SAMPLE_SIZE))

    @property
    def _sources(self) -> list[str]:
        return [source for source, _ in self._sample]

    def _choose_sizes(self, inherited: Subwords | None) -> str:
        config, data = self._config, self._config.data
        if inherited:
            self.choose(config, {"data.subwords": max(FEWEST_SUBWORDS, len(inherited))})
        if not data.path and not data.name:
            return self.choose(config, sizes.SAMPLE)
        pair_bytes = np.mean([len("".join(pair).encode()) for pair in self._sample])
        megabytes = float(pair_bytes) * self.dataset.counts["train"] / 1e6
        return self.choose(config, sizes.for_text(config, megabytes))

    def _learn_subwords(self) -> Subwords:
        data = self._config.data
        learn = functools.partial(self.dataset.learn_subwords, lowercase=data.lowercase)
        if data.varied:
            size = data.subwords - len(STAND_INS)
            return with_stand_ins(learn_with_twins(learn, self._sources, size, data.lowercase))
        return learn(data.subwords)

    def _target_counts(self) -> np.ndarray:
        is_kept, counts_V = np.zeros(len(self._train), bool), np.zeros(len(self.tokenizer), int)
        is_kept[self._kept] = True
        for rows, part in self._train.sides["target"].parts():
            np.add.at(counts_V, part.values[np.repeat(is_kept[rows], part.lengths)], 1)
        return counts_V

    def _rows_that_fit(self, spec: Architecture) -> int:
        length = self._config.data.max_length
        row_bytes = 2 * _passes(self._config) * length * spec.activation_bytes(length)
        parameters, shard_state = _parameters(self._config), self._config.shard_state
        rows = memory.rows_that_fit(row_bytes, parameters, shard_state=shard_state)
        if backend.is_cpu() and spec.width <= _NARROW:  # then memory traffic costs the most
            return min(rows, max(_CPU_CACHE_BYTES // row_bytes, math.ceil(_MIN_TOKENS / length)))
        return rows


@dataclasses.dataclass(frozen=True)
class Ending:
    """Decides when weight averaging begins, and when training ends after it.

    Attributes:
      steps: the maximum number of steps.
      every: steps between validations.
      averaged_validations: the length of the averaging, which is at most a quarter of `steps`.
      patience: averaging begins once so many validations in a row have brought no new best.
    """

    steps: int
    every: int
    averaged_validations: int
    patience: int | None

    def should_average(self, progress: Progress) -> bool:
        """Whether averaging begins now."""
        has_stalled = is_out_of_patience(progress, self.patience)
        is_due = has_stalled or progress.step + self._averaged_steps >= self.steps
        return self._averaged_steps > 0 and is_due and progress.step < self.steps

    def last_step(self, progress: Progress) -> int:
        """Where training ends, as far as can be told now."""
        if progress.averaging_start is not None:
            return min(self.steps, progress.averaging_start + self._averaged_steps)
        return progress.step if is_out_of_patience(progress, self.patience) else self.steps

    @property
    def _averaged_steps(self) -> int:
        return self.every * min(self.averaged_validations, self.steps // (4 * self.every))


def _parameters(config: ConfigDict) -> int:
    """The size of the model's matrices."""
    model = config.model
    layer = 12 * model.width + 4 * model.feed_forward
    return model.width * (model.layers * layer + config.data.subwords)


def _passes(config: ConfigDict) -> int:
    return 2 if config.r_drop else 1


def _has_cudnn(config: ConfigDict) -> bool:
    """Whether cuDNN's attention applies. A size that is yet to be chosen is taken to fit."""
    width, heads = config.model.width, config.model.heads
    head_size = width // heads if width and heads else 64
    length = config.data.max_length or 128
    return has_cudnn_attention(matmul_dtype(config.precision), head_size, length)
