"""The language-model task: its data, its recipe and its results."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from adv_core.devices import memory
from adv_core.devices.backend import matmul_dtype, transformer_options
from adv_core.display import describe, say
from adv_core.errors import UserError
from adv_core.loop import Check, Phase
from adv_core.progress import Progress, is_nonmonotone, is_out_of_patience
from adv_core.run import stored_config
from adv_core.state import Batch, ModelState, Objective, Params
from adv_core.workdir.folder import RunFolder
from adv_lm import migrations
from adv_lm.adversary import Adversary
from adv_lm.adversary_config import radius_switch
from adv_lm.hub.source import INDEX, WEIGHTS, Pretrained
from adv_lm.hub.tokenizer_files import Extras
from adv_lm.language import checks, dynamic, sampled_softmax
from adv_lm.language.body import Dropout
from adv_lm.language.chatting import ANSWER_SCORES, ChatModel
from adv_lm.language.config import KEYS, TRANSFORMERS, check_config, default_config, samples_softmax
from adv_lm.language.data.chat_corpus import ChatCorpus
from adv_lm.language.data.sources import load_text
from adv_lm.language.data.text import Text, TextTokenizer, load_tokenizer
from adv_lm.language.material import ChatMaterial, TextMaterial, check_length
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import TrainingLoss, make_optimizer
from adv_lm.language.registry import BUILT_IN, find_body, source_hash
from adv_lm.language.report import LanguageModelReporter
from adv_lm.language.run import LanguageModelRun
from adv_lm.language.timetable import Timetable, suitable_length
from adv_lm.lora import ADAPTERS, Lora
from adv_lm.softmax import SoftmaxTask, steps_per_dispatch

_HELD_OUT = ("valid", "test")
_WITHOUT_DYNAMIC = "Repeat the command with --config.dynamic.enabled=False."
_TABLES = ("embedding", "output_embedding", "output_bias")  # they have a row for each token


class LanguageModelling(SoftmaxTask):
    """Trains a language model, with any body, on a text or on chats."""

    tokenizer: TextTokenizer
    run_class = LanguageModelRun
    reporter_class = LanguageModelReporter
    keys = KEYS
    migrations = migrations.LANGUAGE_MODEL
    default_config = staticmethod(default_config)

    def __init__(
        self, config: ConfigDict, data_dir: Path | None, vocabulary_from: Path | None
    ) -> None:
        self._config, data = config, config.data
        self.dataset = text = load_text(data, data_dir, self._check_text)
        pretrained = Pretrained(config.model.pretrained) if config.model.pretrained else None
        if vocabulary_from:
            tokenizer = load_tokenizer(data, vocabulary_from)
            self._extras = Extras.load(vocabulary_from)
        else:
            tokenizer = pretrained.tokenizer() if pretrained else text.fit_tokenizer(data)
            self._extras = pretrained.extras() if pretrained else None
        self.tokenizer = tokenizer.for_corpus(text.has_records, text.are_lines)
        self._added_tokens = len(self.tokenizer) - len(tokenizer)
        self.model = LanguageModel.from_config(
            config, len(self.tokenizer), self.tokenizer.record_start, self.tokenizer.end_id
        )
        self._parents_lora = None
        if config.init_from and vocabulary_from:
            self._parents_lora = Lora.of(stored_config(RunFolder(vocabulary_from)))
        keeps_base = not config.init_from or self._parents_lora == self.model.lora
        if self._extras and (self._added_tokens or not keeps_base or not self.model.lora):
            self._extras = self._extras._replace(base="")
        if config.model.body not in BUILT_IN:
            self._check_own_body()
        self.chat_model = None
        self._material: TextMaterial | ChatMaterial
        if isinstance(text, ChatCorpus):
            self.chat_model = ChatModel.of(
                self.model, self.tokenizer, self._extras, vocabulary_from
            )
            self.model = self.chat_model.model
            self._material = ChatMaterial(text, self.chat_model, config)
        else:
            self._material = TextMaterial(text, self.tokenizer, self.model, config)
            if text.has_records and self._extras and "chat_template" in self._extras.tokenizer:
                self._check_no_turns()
        self.windows = self._material.windows
        self.data_fingerprint = text.fingerprint
        self.summary = "\n".join(self._material.notes)
        self._timetable = self._plan_length()
        shape_BT = config.batch_size, self.windows.longest
        self._choose_loss(shape_BT, self.model.embedding_size, self.model.experts)
        # A run that has begun has its own copy of all that it needs, and asks the Hub for nothing.
        if pretrained and not config.init_from and (pretrained.is_local or not vocabulary_from):
            self.dependencies = {**self.dependencies, "model.pretrained": pretrained.digest()}
        if pretrained and not vocabulary_from:
            sizes = config.model.layers, config.model.context
            self.starting_weights = functools.partial(pretrained.params, *sizes)

    @staticmethod
    def check_config(config: ConfigDict) -> None:
        check_config(config)
        parent = Path(config.init_from).expanduser()
        if config.init_from and any((parent / name).is_file() for name in (WEIGHTS, INDEX)):
            raise UserError("init_from holds a `transformers` model. Give it as model.pretrained.")
        find_body(config.model.body).check_config(config)

    @staticmethod
    def adversary_switch(config: ConfigDict) -> str:
        if config.model.body in TRANSFORMERS:
            return radius_switch(config, best="adversary.margin=0,0.05")
        return radius_switch(config, best="adversary.alpha=0,0.005")

    @staticmethod
    def starting_settings(config: ConfigDict) -> dict[str, Any]:
        model = config.model
        if not model.pretrained:  # a child run with another window needs the number of positions
            is_implied = model.body in TRANSFORMERS and not model.context
            return {"model.context": config.window.length} if is_implied else {}
        sizes = Pretrained(model.pretrained).settings()
        if model.context and model.context <= sizes["model.context"]:
            del sizes["model.context"]
        elif sizes["model.body"] == "llama":  # whose many positions would not fit a window
            wanted = model.context or config.window.length
            sizes["model.context"] = min(wanted, sizes["model.context"])
        return sizes

    def save_vocabulary(self, folder: Path) -> None:
        super().save_vocabulary(folder)
        if self._extras:
            self._extras.save(folder)
        if self.chat_model:
            self.chat_model.save(folder)

    def initial(self, key: Array) -> tuple[Params, ModelState]:
        state = None if self.chat_model else self.model.initial_state(self._config.batch_size)
        return self.model.initial_params(key), ModelState(rows=state)

    def adapt_weights(self, params: Params) -> Params:
        """Returns the weights with adapters or else in float32, and a row for any added token.

        A parent's adapters go on training if they are like this run's, and are merged otherwise.
        """
        lora = self.model.lora
        if self._added_tokens:
            params = _with_mean_rows(params)
        if self._parents_lora and self._parents_lora != lora:
            params = self._parents_lora.merged(params)
        if not lora:
            return jax.tree.map(lambda x: x.astype(np.float32, copy=False), params)
        if ADAPTERS in params:
            return params
        return lora.added_to(params, jax.random.key(self._config.seed))

    def recipe(self, fit: Callable[[Phase], None]) -> None:
        config, finetune = self._config, self._config.finetune
        if config.dynamic.enabled and not self.chat_model:
            dynamic.check_room(self.model, _WITHOUT_DYNAMIC)
        model = self.model.clone(
            dropout=Dropout(**config.dropout.to_dict()),
            input_noise=config.adversary.input_noise,
            dtype=_matmul_dtype(config),
        )
        decays = config.optimizer.schedule != "constant"
        decay_steps = self._timetable.last_step(Progress()) if decays else None
        phase = self._phase("train", model, config.optimizer.learning_rate, decay_steps)
        if samples_softmax(config) and config.sampled_softmax.words < model.vocab_size:
            phase = self._with_sampled_softmax(phase)
        fit(phase)

        model = model.clone(input_noise=0.0)
        for number in range(1, finetune.rounds + 1):
            if number == finetune.rounds and finetune.last_latent_dropout is not None:
                dropout = dataclasses.replace(model.dropout, latent=finetune.last_latent_dropout)
                model = model.clone(dropout=dropout)
            phase = self._phase(f"fine-tune {number}", model, finetune.learning_rate, None)
            last_step = self._last_finetuning_step
            fit(dataclasses.replace(phase, should_average=lambda _: True, last_step=last_step))

    def validate(self, params: Params) -> Check:
        return self._material.validate(params)

    def results(self, run: LanguageModelRun, finished: bool) -> dict[str, Any]:
        """The plain scores and, for a finished run, those of the methods that are enabled."""
        generate = run.config.evaluation.generate
        plain = {split: run.evaluate(split=split, generate=generate) for split in _HELD_OUT}
        results, passes = _headline(plain, ""), [plain]
        can_adapt = finished and not self.chat_model
        adapts = can_adapt and run.config.dynamic.enabled
        cache = can_adapt and run.config.cache.enabled
        if adapts or cache:
            say(f"{describe(results)}. Now adapting to the text.")
        if cache:
            cached = {split: run.evaluate(split=split, cache=True) for split in _HELD_OUT}
            results |= _headline(cached, "cache_") | {"cache_settings": cached["test"]["cache"]}
            passes.append(cached)
        if adapts:
            tune = run.config.dynamic.tune
            with memory.explained(f"The training is saved. {_WITHOUT_DYNAMIC}"):
                valid = run.evaluate(split="valid", dynamic=True, cache=cache, tune=tune)
                test = run.evaluate(split="test", dynamic=True, cache=cache)
            adapted = {"valid": valid, "test": test}
            # A pass with the cache also gives the scores of dynamic evaluation alone.
            alone = {split: own.get("without_cache", own) for split, own in adapted.items()}
            results |= _headline(alone, "dynamic_") | {"dynamic_settings": test["dynamic"]}
            if cache:
                results |= _headline(adapted, "dynamic_cache_")
                results["dynamic_cache_settings"] = test["cache"]
            passes.append(adapted)
        for split in _HELD_OUT:
            results |= {f"{split}_{key}": plain[split][key] for key in ("tokens", "unknown_share")}
        results["partial"] = any(own["partial"] for one in passes for own in one.values())
        return results

    def _plan_length(self) -> Timetable:
        """Returns the timetable, and adds to the summary what the config had left open."""
        config, windows = self._config, self.windows
        if config.epochs is None:
            chosen = self.choose(config, suitable_length(config, windows))
            if chosen:
                passes = config.steps / windows.first_step(1)
                self.summary += f"\nTo suit the text, {chosen}. Epochs: {passes:.3g}."
        timetable = Timetable(config, windows)
        if timetable.epochs not in (None, config.epochs):
            self.summary += (
                f"\nThe text is short, so training takes {timetable.epochs} epochs, to reach "
                f"min_steps={config.min_steps}."
            )
        return timetable

    def _phase(
        self, name: str, model: LanguageModel, learning_rate: float, decay_steps: int | None
    ) -> Phase:
        config, windows = self._config, self.windows
        are_frozen = bool(model.lora)
        chunk_size = memory.chunk_size(model.experts * model.vocab_size, are_frozen)
        loss = TrainingLoss(
            model,
            self.token_loss,
            **config.penalty,
            chunk_size=chunk_size,
            input_epsilon=config.adversary.input_epsilon,
        )
        weights = model.body.multiplies_per_token(config) + model.vocab_size * model.embedding_size
        head = (model.experts - 1) * model.vocab_size * model.embedding_size
        flops = 6 * (weights + head) * config.batch_size * windows.longest
        optimizer = make_optimizer(config.optimizer, learning_rate, decay_steps)
        row_bytes = model.row_bytes(windows.longest)
        return Phase(
            name=name,
            unit="tokens",
            objectives=[Objective(loss, optimizer, moves=(ADAPTERS,) if model.lora else None)],
            freezes_rest=are_frozen,
            batch_at=windows.batch_at,
            next_check=self._timetable.next_check,
            validate=self.validate,
            last_step=self._last_step,
            should_average=self._should_average,
            validates_start=bool(config.model.pretrained),
            validates_end=True,
            steps_per_dispatch=1 if windows.variable else steps_per_dispatch(flops),
            max_rows=memory.rows_that_fit(row_bytes, weights, are_frozen, config.shard_state),
            state_bytes=memory.state_bytes(weights, are_frozen),
            compiler_options=transformer_options() if model.max_length else None,
            loss_limit=self.loss_limit,
            advice=Adversary.of(config).advice,
        )

    def _with_sampled_softmax(self, phase: Phase) -> Phase:
        """Returns the phase with sampled negatives in its first batches."""
        config, settings = self._config, self._config.sampled_softmax
        chances_V = sampled_softmax.inclusion_chances(self._target_counts(), settings.words)
        end = self._timetable.steps_in(settings.share)
        if settings.share < 1 and self._timetable.next_check(max(end - 1, 0)) != end:
            # No validation parts the two kinds of step, which cannot share a dispatch.
            phase = dataclasses.replace(phase, steps_per_dispatch=1)

        def batch_at(step: int) -> Batch:
            batch = phase.batch_at(step)
            if step >= end:
                return batch
            random = np.random.default_rng([config.seed, step, 1])
            negatives = sampled_softmax.draw(chances_V, random)
            return batch._replace(shared=batch.shared | {"negatives": negatives})

        return dataclasses.replace(phase, batch_at=batch_at)

    def _target_counts(self) -> np.ndarray:
        return self._material.target_counts()

    def _last_step(self, progress: Progress) -> int:
        patience, start = self._config.averaging.patience, progress.averaging_start
        if start is not None and is_out_of_patience(progress, patience, start):
            return progress.step
        return max(progress.step, self._timetable.last_step(progress))

    def _last_finetuning_step(self, progress: Progress) -> int:
        config = self._config
        by_rule = config.finetune.stop == "nonmonotone"
        if by_rule and is_nonmonotone(progress.scores, config.averaging.interval):
            return progress.step
        return self._last_step(progress)

    def _should_average(self, progress: Progress) -> bool:
        averaging = self._config.averaging
        if averaging.start == "nonmonotone":
            return is_nonmonotone(progress.scores, averaging.interval)
        epochs = self._timetable.epochs_done(progress)
        return averaging.start == "epoch" and epochs >= averaging.epoch

    def _check_own_body(self) -> None:
        """Checks a body that a config registered, and records the hash of its code."""
        code = source_hash(self._config.model.body)
        if code:
            self.dependencies = {**self.dependencies, "model.body": code}
        checks.check_causal(self.model)
        checks.check_cache(self.model)

    def _check_no_turns(self) -> None:
        """Refuses records that spell out chats, whose turns would each be read alone."""
        end = self.tokenizer.eos_id
        if self._target_counts()[end] > len(self.dataset.splits["train"]):
            raise UserError(
                f"A record holds {self.tokenizer[end]}, which ends a record, so a chat's turns "
                "would not see each other. Give each chat as `messages`, and no column `text`."
            )

    def _check_text(self, text: Text) -> None:
        check_length(len(text.splits["train"].values), text.unit, self._config)


def _with_mean_rows(params: Params) -> Params:
    """Gives an end token that the weights lack the mean of the other tokens' vectors."""
    tables = {name: params[name] for name in _TABLES if name in params}
    for name, table in tables.items():
        mean = table.mean(axis=0, keepdims=True, dtype=np.float32)
        tables[name] = np.concatenate([table, mean.astype(table.dtype)])
    return params | tables


def _headline(metrics: Mapping[str, Mapping[str, Any]], prefix: str) -> dict[str, Any]:
    """Each split's perplexity and any other scores, under their names in the results."""
    return {
        f"{split}_{prefix}{name}": own[name]
        for name in ("perplexity", "bits_per_byte", *ANSWER_SCORES)
        for split, own in metrics.items()
        if name in own
    }


def _matmul_dtype(config: ConfigDict) -> DTypeLike:
    """Flax's own layers, which a user's body has, are slower in a CPU's bfloat16."""
    may_gain = config.cpu_bfloat16 and config.model.body in BUILT_IN
    return matmul_dtype(config.precision, config.model.embedding_size if may_gain else 0)
