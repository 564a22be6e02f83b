"""The one training loop."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from adv_core.devices import backend, heap, hosts, memory
from adv_core.devices.sharding import Layout
from adv_core.devices.signals import deferred_interrupts
from adv_core.devices.slices import takes_slices
from adv_core.display import ProgressDisplay, describe, say
from adv_core.errors import UserError
from adv_core.progress import Progress, diverged, next_multiple
from adv_core.state import Batch, Initial, Objective, Params, TrainState, shapes_of
from adv_core.step import Dispatch, StepReport, make_dispatch
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.metrics import MetricsLog, OnMetrics


class Check(NamedTuple):
    """A validation result."""

    score: float  # selects the best weights; lower is better
    metrics: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Phase:
    """A stretch of training under fixed objectives. Its functions are pure, so it can resume.

    Attributes:
      name: what the display calls it.
      unit: what the first objective counts, such as "tokens".
      objectives: what each step minimises, in order.
      batch_at: the global batch for a step, counted from 0 over all phases. Another thread may
        call it, while the steps before are running.
      next_check: the first step count after the given one at which to validate.
      validate: scores weights on validation data.
      last_step: the step count at which the phase ends, as far as can be told now.
      should_average: whether to begin averaging; asked at the start and after each validation.
      validates_start: whether the starting weights are trained ones, as those of `init_from` are.
        They are then validated, and stay the best until training beats them.
      validates_end: whether its last step is validated too, wherever that falls.
      steps_per_dispatch: above 1 for short steps, whose batches must all have one shape.
      resident: arrays to keep on the devices, which a loss finds in `batch.resident`.
      resident_of: makes those from the weights, on the host. It may read only weights that the
        phase does not move, since a resumed run calls it again.
      row_size: how much of the config's `micro_batch_size` a row takes, if that counts tokens.
      max_rows: the rows that fit on a device at once, for a config with no `micro_batch_size`.
      state_bytes: roughly what the state takes, for a config with `shard_state=None`.
      is_divisible: False for a loss that compares rows, and so takes no micro-batches.
      compiler_options: XLA's, for the step.
      freezes_rest: whether the weights that no objective moves are frozen. All phases must agree.
      loss_limit: from the run's first training loss, the loss past which it may have diverged.
      advice: from the metrics logged at a validation, a warning or "". A process gives only one.
    """

    name: str
    unit: str
    objectives: Sequence[Objective]
    batch_at: Callable[[int], Batch]
    next_check: Callable[[int], int]
    validate: Callable[[Params], Check]
    last_step: Callable[[Progress], int]
    should_average: Callable[[Progress], bool] = lambda _: False
    validates_start: bool = False
    steps_per_dispatch: int = 1
    resident: Any = None
    resident_of: Callable[[Params], Any] | None = None
    row_size: int = 1
    max_rows: int | None = None
    is_divisible: bool = True
    compiler_options: dict[str, Any] | None = None
    loss_limit: Callable[[float], float] = lambda _: math.inf
    advice: Callable[[Mapping[str, float]], str] = lambda _: ""
    freezes_rest: bool = False
    state_bytes: int = 0
    validates_end: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """All of XLA's options for the step: the backend's and the phase's own."""
        return backend.step_options() | (self.compiler_options or {})

    def next_validation(self, progress: Progress) -> int:
        """The step count at which the loop validates next."""
        regular = self.next_check(progress.step)
        return min(regular, self.last_step(progress)) if self.validates_end else regular

    def split(self, params: Params) -> tuple[Params, Params]:
        """The weights that train, and the frozen ones."""
        if not self.freezes_rest:
            return params, {}
        trained = {key: x for one in self.objectives for key, x in one.own(params).items()}
        return trained, {key: x for key, x in params.items() if key not in trained}

    def layout(self, config: ConfigDict) -> Layout:
        """Where this phase's rows and state go."""
        size = config.micro_batch_size if self.is_divisible else None
        rows = self.max_rows if size is None else max(1, size // self.row_size)
        is_sharded = memory.should_shard(config.shard_state, self.state_bytes)
        return Layout(micro_batch_size=rows, shard_state=is_sharded)

    def compile(self, config: ConfigDict) -> Dispatch:
        """This phase's step, for up to `steps_per_dispatch` batches a call."""
        layout, per_dispatch = self.layout(config), self.steps_per_dispatch
        return make_dispatch(self.objectives, layout, per_dispatch, self.resident, self.options)


class Trainer:
    """Runs a recipe's phases in a run folder, from its newest checkpoint if it has one.

    Args:
      config: the run's.
      folder: the run's, locked.
      initial: makes the parameters and the model's state from a key. It is traced several times,
        unless it is under `jax.jit`.
      before_training: called before a phase takes a step.
      on_metrics: gets each line of the log.
      starting_weights: reads weights to the host, which take the place of those of `initial`.
    """

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder,
        initial: Initial,
        before_training: Callable[[], None],
        on_metrics: OnMetrics | None = None,
        starting_weights: Callable[[], Params] | None = None,
    ) -> None:
        self._before_training, self._starting_weights = before_training, starting_weights
        self._config, self._checkpoints, self._initial = config, folder.checkpoints, initial
        saved = self._checkpoints.newest(repair=True)
        self.progress = saved or Progress()
        self._saved_step = saved.step if saved else None
        if saved:
            say(f"Resuming from step {saved.step}.")
        self.cut_short = False  # by `max_steps`
        self._log = MetricsLog(folder.path, self.progress, on_metrics)
        self._phases_begun, self._has_advised = 0, False
        self._batch_maker = ThreadPoolExecutor(1)

    def fit(self, phase: Phase) -> None:
        """Trains the recipe's next phase to its end, or passes over it if that is already done.

        Every phase but the first starts from the best weights so far, with fresh optimisers.
        """
        index = self._phases_begun
        self._phases_begun += 1
        if index < self.progress.phase:
            return
        max_steps = self._config.max_steps
        is_at_max_steps = max_steps is not None and self.progress.step >= max_steps
        if index > self.progress.phase and is_at_max_steps:
            self.cut_short = True
            return
        with memory.explained(self._cure_for_memory(phase)), heap.keeping_freed_memory():
            self._fit(phase, index)

    def close(self) -> None:
        """Finishes the save in flight, and logs the steps since the last line."""
        self._batch_maker.shutdown()
        with contextlib.closing(self._log):
            self._checkpoints.wait()
            if self.progress.unlogged and self._saved_step == self.progress.step:
                self._log.write(self.progress.step, None)

    def _fit(self, phase: Phase, index: int) -> None:
        state = self._open(phase, index)
        goal = self._goal(phase)
        if self.progress.step < goal:
            self._before_training()
            if phase.resident_of:
                resident = phase.resident_of(hosts.fetch(state.weights))
                phase = dataclasses.replace(phase, resident=resident)
            is_fine_tuning = phase.validates_start or self._config.init_from
            if is_fine_tuning and self.progress.step == 0:
                self._validate_start(phase, state)
        display = ProgressDisplay(phase.name, phase.unit, self.progress.step, goal)
        with deferred_interrupts() as interrupted, contextlib.closing(display):
            state = self._train(phase, state, display, interrupted)
            self._save(state)
            self._checkpoints.wait()
            hosts.wait_for_all()  # a host that left now would take the others with it
            if interrupted:
                say(f"Saved step {self.progress.step}. The same command resumes from there.")
        self.cut_short = self.progress.step < phase.last_step(self.progress)
        self._check_end(phase, state)

    def _cure_for_memory(self, phase: Phase) -> str:
        if not phase.is_divisible:
            return "Choose a smaller batch_size or model."
        layout = phase.layout(self._config)
        rows = math.ceil(self._config.batch_size // phase.row_size / layout.mesh.size)
        rows = math.ceil(rows / layout.micro_batches(max(1, rows)))
        if rows > 1:
            size = math.ceil(rows / 2) * phase.row_size
            return f"Repeat the command with --config.micro_batch_size={size}, or less."
        cure = "more devices"
        if not layout.shard_state:
            cure = "--config.shard_state=True on several devices"
        return (
            "A micro_batch_size of one row is already the least. Choose a smaller model or shorter "
            f"rows, or use {cure}."
        )

    def _open(self, phase: Phase, index: int) -> TrainState:
        progress, layout = self.progress, phase.layout(self._config)
        initial_key, root_key = jax.random.split(jax.random.key(self._config.seed))

        def create(params: Params, key: Array) -> TrainState:
            _, model_state = self._initial(key)  # whose weights are never drawn
            return TrainState.create(root_key, params, model_state, phase.objectives, progress.step)

        fresh, _ = shapes_of(self._initial)
        trained, frozen = phase.split(fresh)
        like = jax.eval_shape(create, trained, initial_key)
        if layout.shard_state and index == progress.phase:
            self._check_sharding(layout, like.replace(frozen=frozen))
        if index == progress.phase and self._saved_step is not None:
            if progress.averaging_start is not None:
                like = like.replace(averaged=like.params)
            state = self._checkpoints.restore(self._saved_step, like, layout.shard_state)
            _check_shapes(state.frozen | state.params, fresh)
            return layout.place(state)

        if index > progress.phase:
            params = self._checkpoints.weights(progress.best_or_last_step, layout.shard_state)
            _check_shapes(params, fresh)
            progress.enter_phase(index)
        elif self._starting_weights:
            params = self._starting_weights()
        else:
            draw = jax.jit(lambda key: self._initial(key)[0], out_shardings=layout.shardings(fresh))
            params = draw(initial_key)
        trained, frozen = phase.split(layout.place(params))
        state = jax.jit(create, out_shardings=layout.shardings(like))(trained, initial_key)
        return self._maybe_average(phase, state.replace(frozen=frozen))

    def _check_sharding(self, layout: Layout, like: TrainState) -> None:
        """Says how the state is divided, and refuses one that could not be saved."""
        total, own = layout.sizes(like)
        why = "" if self._config.shard_state else ", since it would fill a device"
        say(f"The state is sharded{why}. Each device holds {own / total:.0%} of it.")
        if own > total / 2 + total / layout.mesh.size / 2:
            say(
                f"Warning: most of the state has no axis that {layout.mesh.size} divides, and so "
                "stays whole. Use another number of devices."
            )
        self._checkpoints.check_reach(total)

    def _train(
        self, phase: Phase, state: TrainState, display: ProgressDisplay, interrupted: list[int]
    ) -> TrainState:
        progress, save_after = self.progress, next_multiple(self._config.checkpoint_every)
        per_dispatch, dispatch = phase.steps_per_dispatch, phase.compile(self._config)
        goal, next_validation = self._goal(phase), phase.next_validation(progress)
        unread: list[tuple[int, Callable[[], list[StepReport]]]] = []

        def read_reports(leave: int = 0) -> None:
            while len(unread) > leave:
                steps_before, fetch = unread.pop(0)
                reports = fetch()
                counted = sum(float(report.examples) for report in reports)
                self._log.count(counted)
                for step, report in enumerate(reports, start=steps_before + 1):
                    total, count = report.metrics[phase.objectives[0].name]
                    loss = float(total / max(count, 1))
                    self._record(phase, step, loss, report)
                    if step % self._config.log_every == 0 and step != next_validation:
                        self._log.write(step, phase.unit)
                display.update(step, goal, loss, counted)  # its steps all arrive at one moment

        def next_batches(start: int) -> list[Batch]:
            end = min(start + per_dispatch, next_validation, save_after(start), goal)
            return [phase.batch_at(step) for step in range(start, end)]

        any_host, first_step = hosts.ballot(), progress.step
        upcoming: Future[list[Batch]] | None = None
        self._log.start_clock()
        while progress.step < goal:
            if any_host(bool(interrupted)):
                interrupted.append(signal.SIGTERM)  # for a host that had no signal of its own
                break
            start, next_save = progress.step, save_after(progress.step)
            batches = upcoming.result() if upcoming else next_batches(start)
            end, upcoming = start + len(batches), None
            if end not in (next_validation, goal):  # on a CPU, this thread computes the step
                upcoming = self._batch_maker.submit(next_batches, end)
            state, fetch = dispatch(state, batches)
            progress.step = end
            unread.append((start, fetch))
            # Reports are read a dispatch late, so that the devices never wait for the host.
            # The first is read at once, which keeps its compilation out of the later speeds.
            must_wait = start == first_step or end in (next_validation, next_save, goal)
            read_reports(leave=0 if must_wait else 1)
            if end == next_validation:
                state = self._validate(phase, state)
                goal, next_validation = self._goal(phase), phase.next_validation(progress)
            if must_wait:
                self._log.start_clock()
            # While steps are being skipped, the state may be why, so it must evict no checkpoint.
            if end == progress.best_step or (end == next_save and not progress.skipped_in_a_row):
                self._save(state)
        read_reports()
        return state

    def _record(self, phase: Phase, step: int, loss: float, report: StepReport) -> None:
        if report.finite:
            self._log.add(report)
        else:
            say(f"Skipped step {step}: its loss or gradient was not finite.")
        self.progress.add_step(loss if report.finite else None, phase.loss_limit)
        self.progress.check_step()

    def _validate(self, phase: Phase, state: TrainState) -> TrainState:
        progress = self.progress
        score, metrics = _validation(phase, state)
        is_sound = score < progress.validation_limit(phase.loss_limit)
        progress.add_validation(score, is_sound and not progress.is_diverging())
        line = self._log.write(progress.step, phase.unit, metrics)
        best = " (best so far)" if progress.best_step == progress.step else ""
        say(f"{phase.name}: step {progress.step}, {describe(metrics)}{best}")
        advice = phase.advice(line)
        if advice and not self._has_advised:
            say(f"Warning: {advice}")
            self._has_advised = True
        return self._maybe_average(phase, state)

    def _validate_start(self, phase: Phase, state: TrainState) -> None:
        self.progress.add_start(*_validation(phase, state))
        say(f"Before training: {describe(self.progress.start_metrics)}")
        self._save(state)

    def _check_end(self, phase: Phase, state: TrainState) -> None:
        self.progress.check_end()
        limit = self.progress.validation_limit(phase.loss_limit, self.cut_short)
        if not math.isfinite(limit):
            return
        score = _validation(phase, state).score
        if score > limit:
            evidence = f"its validation loss, {score:.3g}, is far above an untrained model's"
            raise diverged(evidence, self.progress)

    def _maybe_average(self, phase: Phase, state: TrainState) -> TrainState:
        if state.averaged is not None or not phase.should_average(self.progress):
            return state
        self.progress.averaging_start = self.progress.step
        say(f"{phase.name}: averaging the weights from step {self.progress.step}.")
        return state.replace(averaged=jax.tree.map(jnp.copy, state.params))

    def _save(self, state: TrainState) -> None:
        if self._saved_step != self.progress.step:
            self._log.sync()
            self._checkpoints.save(state, self.progress)
            self._saved_step = self.progress.step

    def _goal(self, phase: Phase) -> int:
        last_step, max_steps = phase.last_step(self.progress), self._config.max_steps
        return last_step if max_steps is None else min(last_step, max_steps)


def _validation(phase: Phase, state: TrainState) -> Check:
    weights = state.weights
    if hosts.are_several() and not takes_slices(phase.objectives[0].loss):
        weights = hosts.fetch(weights)
    score, metrics = phase.validate(weights)
    score = hosts.on_leader(lambda: score)  # hosts may round differently, but must decide alike
    return Check(score if math.isfinite(score) else math.inf, metrics)


def _check_shapes(saved: Params, wanted: Params) -> None:
    """The config cannot have changed them, but a vocabulary file or the user's code can."""
    if jax.tree.map(jnp.shape, saved) != jax.tree.map(jnp.shape, wanted):
        raise UserError(
            "The model does not fit the run's stored weights. Its vocabulary file is cut short or "
            "damaged, or the code that defines the model has changed. Restore it."
        )
