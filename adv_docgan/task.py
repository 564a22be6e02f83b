"""The document task: its data, its phases of training and its results."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from threadpoolctl import threadpool_limits

from adv_core.data.splits import describe_overlap
from adv_core.devices.backend import small_matmul_options
from adv_core.errors import DivergenceError, UserError
from adv_core.loop import Check, Phase
from adv_core.progress import Progress, is_out_of_patience, next_multiple
from adv_core.state import ModelState, Params
from adv_core.storage import digest
from adv_core.task import Task
from adv_docgan import migrations
from adv_docgan.bag_of_words import BagOfWords, Bags, choose_vocabulary
from adv_docgan.config import (
    KEYS,
    autoencoder_settings,
    check_config,
    default_config,
    is_joined,
    settings_for,
)
from adv_docgan.data.sources import corpus_documents, given_words, load_collection
from adv_docgan.evaluation import SELECTION_FRACTION, Corpus, half_match
from adv_docgan.joined import encoder_of, outside_share, stored_encoder
from adv_docgan.models import NOISE_SIZE, Generator
from adv_docgan.phases import head_phase, model_phase
from adv_docgan.pretrained import locate
from adv_docgan.report import DocumentReporter
from adv_docgan.run import DocumentRun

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
        config.model.encoder = locate(config.model.encoder)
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
            encoder = stored_encoder(config, vocabulary_from)
        else:
            if words is None:
                bag = choose_vocabulary(collection, train, data)
            else:
                bag = BagOfWords(tuple(words))
            encoder = encoder_of(config, bag.fit(collection, train, data.idf_power))
        bag, bags = encoder.bag, encoder.bag.read(collection)
        for split, rows in self._corpus.rows.items():
            if len(rows) and not bags[self._corpus.queries(split)].words.nnz:
                raise UserError(
                    f"No word of the {split} documents is in the vocabulary. Give more text, or "
                    "other words as data.vocabulary."
                )
        vectors = encoder.with_vectors(collection, corpus_documents(data, data_dir)).vectors
        self._bags = dataclasses.replace(bags, vectors=vectors)
        self._encoder: Any = encoder
        if encoder.fingerprint:
            self.dependencies = {**self.dependencies, "model.encoder": encoder.fingerprint}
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
        chosen = self._choose_settings(keys[train])
        if chosen:
            lines.append(f"Chosen for these documents: {chosen}.")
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
        self._encoder.save(folder)

    def initial(self, key: Array) -> tuple[Params, ModelState]:
        config, encoder, (model_key, other_key) = self._config, self._encoder, jax.random.split(key)
        model = encoder.model
        params = {"model": model.init(model_key, *model.example())["params"]}
        if config.adversary.negatives == "generator":
            noise, is_real = jnp.zeros((1, NOISE_SIZE)), jnp.ones(1, bool)
            generator = Generator(model.vocab_size, learned_scale=config.adversary.learned_scale)
            params["generator"] = generator.init(other_key, noise, is_real)["params"]
        if is_joined(config):
            params |= encoder.initial(other_key, self._training, config.head.encoder_share)
        return params, ModelState()

    def recipe(self, fit: Callable[[Phase], None]) -> None:
        config, encoder = self._config, self._encoder

        def last_step(progress: Progress) -> int:
            has_stalled = is_out_of_patience(progress, config.patience)
            return progress.step if has_stalled else config.steps

        phase = functools.partial(
            Phase,
            name="train",
            unit="documents",
            next_check=next_multiple(config.validate_every),
            validate=self.validate,
            last_step=last_step,
            compiler_options=small_matmul_options(),
            loss_limit=lambda first_loss: _MAX_LOSS_GROWTH * first_loss,
        )
        own = model_phase(config, encoder, self._training)
        if not is_joined(config):
            fit(phase(**own))
            return

        def unselected(params: Params) -> Check:
            return self.validate(params)._replace(score=math.inf)

        # No score without labels can compare the two phases, so the last step is the one selected.
        end = config.steps + config.head.steps
        fit(phase(**own, validate=unselected, last_step=lambda _: config.steps))
        head = head_phase(config, encoder, self._training)
        fit(phase(**head, name="head", next_check=next_multiple(end), last_step=lambda _: end))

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
        run.encoder, run.corpus_bags = self._encoder, self._bags  # so that none is loaded again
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

    @property
    def _training(self) -> Bags:
        return self._bags[self._corpus.rows["train"]]

    def _choose_settings(self, copy_keys: np.ndarray) -> str:
        """Sets the keys that follow the training documents, and returns them as a phrase."""
        config, (_, distinct) = self._config, np.unique(copy_keys, return_index=True)
        values = settings_for(config, len(distinct))
        if is_joined(config) and config.head.encoder_share is None:
            values["head.encoder_share"] = outside_share(
                self._encoder.bag, self._training[distinct]
            )
        return self.choose(config, values)

    def _draw(self, run: DocumentRun, curves: dict[str, Any]) -> None:
        from adv_docgan import plots  # slow to import

        corpus, queries = self._corpus, self._corpus.queries("test")
        rows = queries if len(queries) > 1 else corpus.database("test")
        mapped, points = plots.map_points(run.corpus_vectors[rows], self._config.seed)
        images = {"map.png": plots.label_map(points, corpus.labels[rows[mapped]].tolist())}
        if curves:
            images["precision_recall.png"] = plots.precision_plot(curves)
        for name, image in images.items():
            run.keep(name, image.png)
