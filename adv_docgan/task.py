"""The document task: its data, its one phase of training and its results."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict
from threadpoolctl import threadpool_limits

from adv_core.data.splits import describe_overlap
from adv_core.devices.backend import is_cpu, matmul_dtype, small_matmul_options
from adv_core.errors import DivergenceError, UserError
from adv_core.loop import Check, Phase
from adv_core.progress import Progress, is_out_of_patience, next_multiple
from adv_core.state import ModelState, Objective, Params
from adv_core.storage import digest
from adv_core.task import Task
from adv_docgan import migrations
from adv_docgan.bag_of_words import BagOfWords, choose_vocabulary
from adv_docgan.config import KEYS, autoencoder_settings, check_config, default_config
from adv_docgan.data.batches import BagBatches, PackedBatches, ViewBatches
from adv_docgan.data.sources import given_words, load_collection
from adv_docgan.encoder import Encoder
from adv_docgan.evaluation import SELECTION_FRACTION, Corpus, half_match
from adv_docgan.models import NOISE_SIZE, Autoencoder, DocNADE, Generator, Projection
from adv_docgan.objectives import Game, contrastive_loss, docnade_loss
from adv_docgan.report import DocumentReporter
from adv_docgan.run import DocumentRun

_VIEW_STEPS = 10  # to a dispatch, which then share their buffers
_MARGIN_PER_WORD = 0.05
_MAX_LOSS_GROWTH = 5  # over the first step's; documents differ in length, and so do batches


class DocumentModelling(Task):
    """The contrastive model, an autoencoder with or without an adversary, or DocNADE."""

    run_class = DocumentRun
    reporter_class = DocumentReporter
    result_files = ("topics.txt", "map.png", "precision_recall.png")
    keys = KEYS
    migrations = migrations.STEPS
    default_config = staticmethod(default_config)
    check_config = staticmethod(check_config)

    def __init__(
        self, config: ConfigDict, data_dir: Path | None, vocabulary_from: Path | None
    ) -> None:
        self._config, data = config, config.data
        self.dataset = collection = load_collection(data, data_dir)
        self._corpus = Corpus.of(collection, config)
        words = None
        if data.vocabulary and not config.init_from:
            try:
                words = given_words(data, data_dir)
                self.dependencies = {"data.vocabulary": digest([], words)}
            except UserError:
                if not vocabulary_from:  # a run that has begun has its own copy of the words
                    raise
        train, valid, test = self._corpus.rows.values()
        if vocabulary_from:
            bag = BagOfWords.load(vocabulary_from)
        elif words is None:
            bag = choose_vocabulary(collection, train, data).fit(collection, train, data.idf_power)
        else:
            bag = BagOfWords(tuple(words)).fit(collection, train, data.idf_power)
        self._encoder = Encoder.of(config, bag)
        self._bags = bag.read(collection)
        for split, rows in self._corpus.rows.items():
            if len(rows) and not self._bags[self._corpus.queries(split)].words.nnz:
                raise UserError(
                    f"No word of the {split} documents is in the vocabulary. Give more text, or "
                    "other words as data.vocabulary."
                )
        self.data_fingerprint = collection.fingerprint
        labels = len(set(collection.labels) - {""})
        ngrams = f" and {len(bag.ngrams):,} n-grams" if bag.ngrams else ""
        sizes = (
            f"{len(train):,} training, {len(valid):,} validation and {len(test):,} test documents; "
            f"{len(bag.words):,} words{ngrams}; {labels or 'no'} labels."
        )
        keys = collection.copy_keys()
        keys_by_split = {split: keys[rows] for split, rows in self._corpus.rows.items()}
        lines = [sizes, *describe_overlap(keys_by_split, "documents")]
        for group in collection.lookalike_labels()[:5]:
            lines.append(f"Warning: {' and '.join(map(repr, group))} count as different labels.")
        self.summary = "\n".join(lines)

    @staticmethod
    def adversary_switch(config: ConfigDict) -> str:
        if config.model.kind not in ("auto", "autoencoder"):
            raise UserError(
                f"model.kind={config.model.kind} has no adversary. Name a key with --vary."
            )
        return "adversary.negatives=none,generator"

    @staticmethod
    def adversary_settings(config: ConfigDict) -> dict[str, Any]:
        if config.model.kind != "auto":
            return {}
        return autoencoder_settings(config) | {"model.kind": "autoencoder"}

    def save_vocabulary(self, folder: Path) -> None:
        self._encoder.bag.save(folder)

    def initial(self, key: Array) -> tuple[Params, ModelState]:
        model, (model_key, generator_key) = self._encoder.model, jax.random.split(key)
        word = jnp.zeros((1, 1), jnp.int32)
        is_dense = isinstance(model, Autoencoder)
        example = (jnp.zeros((1, model.vocab_size)),) if is_dense else (word, word)
        params = {"model": model.init(model_key, *example)["params"]}
        if self._config.adversary.negatives == "generator":
            noise, is_real = jnp.zeros((1, NOISE_SIZE)), jnp.ones(1, bool)
            variables = Generator(model.vocab_size).init(generator_key, noise, is_real)
            params["generator"] = variables["params"]
        return params, ModelState()

    def recipe(self, fit: Callable[[Phase], None]) -> None:
        config, encoder, bags = self._config, self._encoder, self._bags[self._corpus.rows["train"]]

        def last_step(progress: Progress) -> int:
            has_stalled = is_out_of_patience(progress, config.patience)
            return progress.step if has_stalled else config.steps

        phase = functools.partial(
            Phase,
            name="train",
            unit="documents",
            objectives=self._objectives(),
            next_check=next_multiple(config.validate_every),
            validate=self.validate,
            last_step=last_step,
            compiler_options=small_matmul_options(),
            loss_limit=lambda first_loss: _MAX_LOSS_GROWTH * first_loss,
        )
        drawing = config.batch_size, config.seed
        if isinstance(encoder.model, Projection):
            dropout = config.model.word_dropout, config.model.corruption
            views = ViewBatches(
                bags.words, lambda words: encoder.inputs(bags.with_words(words)), dropout, *drawing
            )
            fit(phase(batch_at=views.batch_at, steps_per_dispatch=_VIEW_STEPS, is_divisible=False))
        elif isinstance(encoder.model, DocNADE):
            packed = PackedBatches(encoder.inputs(bags), *drawing)
            by_row = is_cpu() and not encoder.model.tree  # one row's logits fit its cache
            fit(phase(batch_at=packed.batch_at, max_rows=1 if by_row else None))
        else:
            dense = BagBatches(encoder.inputs(bags), *drawing)
            fit(
                phase(
                    batch_at=dense.batch_at,
                    steps_per_dispatch=dense.steps_per_dispatch,
                    resident=dense.resident,
                )
            )

    # BLAS's idle threads would spin on after a validation, and take a core from the next steps.
    @threadpool_limits.wrap(limits=1, user_api="blas")
    def validate(self, params: Params) -> Check:
        encoder, train = self._encoder, self._corpus.rows["train"]
        try:
            vectors, origin = encoder.vectors_and_origin(params, self._bags, train)
        except DivergenceError:
            return Check(math.inf, {})
        curve = self._corpus.precision(vectors, "valid", [SELECTION_FRACTION])
        if curve:
            (value,) = curve.values()
            return Check(-value, {"valid_precision": value})
        valid = self._bags[self._corpus.queries("valid")]
        value = half_match(valid, lambda bags: encoder.vectors(params, bags, origin))
        return Check(-value, {"valid_half_match": value})

    def results(self, run: DocumentRun, finished: bool) -> dict[str, Any]:
        splits = [split for split in ("valid", "test") if len(self._corpus.rows[split])]
        metrics = {split: run.evaluate(split=split) for split in splits}
        curves = {s: metrics[s]["precision"] for s in splits if "precision" in metrics[s]}
        topics = run.topics()
        rows = (f"{x['unit']:>3}  {x['share']:>6.1%}  {' '.join(x['words'])}\n" for x in topics)
        run.keep("topics.txt", "".join(rows).encode())
        if self._config.figures:
            self._draw(run, curves)
        return {
            **{f"{split}_precision": curve for split, curve in curves.items()},
            "valid_half_match": metrics["valid"]["half_match"],
            "topic_coherence": float(np.mean([topic["coherence"] for topic in topics] or [0])),
            "documents": {split: len(rows) for split, rows in self._corpus.rows.items()},
            "partial": any(metrics[split]["partial"] for split in splits),
        }

    def _objectives(self) -> list[Objective]:
        config = self._config
        update = _optimizer(config, config.optimizer.weight_decay)
        model = self._encoder.model
        if isinstance(model, Projection):
            loss = functools.partial(contrastive_loss, model, config.model.temperature)
            return [Objective(loss, update)]
        dtype = matmul_dtype(config.precision)
        model = model.clone(dtype=dtype)
        if isinstance(model, DocNADE):
            return [Objective(functools.partial(docnade_loss, model), update)]
        margin = config.adversary.margin
        game = Game(
            autoencoder=model,
            generator=Generator(model.vocab_size, sharded=True, dtype=dtype),
            negatives=config.adversary.negatives,
            weighted=config.data.weighting == "tfidf",
            margin=_MARGIN_PER_WORD * model.vocab_size if margin is None else margin,
            corruption=config.model.corruption,
            shared_mask=config.model.shared_mask,
            pull_away=config.adversary.pull_away,
        )
        players = [Objective(game.discriminator_loss, update, ("model",))]
        if game.negatives == "generator":
            update = _optimizer(config, decay=0.0)
            players.append(Objective(game.generator_loss, update, ("generator",), "generator_loss"))
        return players

    def _draw(self, run: DocumentRun, curves: dict[str, Any]) -> None:
        from adv_docgan import plots  # slow to import

        corpus, queries = self._corpus, self._corpus.queries("test")
        rows = queries if len(queries) > 1 else corpus.database("test")
        labels, seed = corpus.labels[rows].tolist(), self._config.seed
        images = {"map.png": plots.document_map(run.corpus_vectors[rows], labels, seed)}
        if curves:
            images["precision_recall.png"] = plots.precision_plot(curves)
        for name, image in images.items():
            run.keep(name, image.png)


def _optimizer(config: ConfigDict, decay: float) -> optax.GradientTransformation:
    settings, rate = config.optimizer, config.optimizer.learning_rate
    if settings.schedule == "linear":
        rate = optax.linear_schedule(rate, 0, config.steps)
    direction = optax.scale_by_adam(settings.beta1) if settings.name == "adam" else optax.identity()
    # Without decay the chain has no link for it, as in the checkpoints of such runs.
    shrinking = [optax.add_decayed_weights(decay)] if decay else []
    return optax.chain(direction, *shrinking, optax.scale_by_learning_rate(rate))
