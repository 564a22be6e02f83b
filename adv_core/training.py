"""From a config to a finished run: it is checked, planned, trained and evaluated."""

import contextlib
import functools
import math
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.config import flatten, with_overrides
from adv_core.data.in_memory import save_examples
from adv_core.devices import backend, heap, hosts
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.loop import Trainer
from adv_core.plan import Plan, checked_config, finished_run, is_finished, make_plan
from adv_core.progress import Progress, diverged
from adv_core.run import PathLike, Run, optional_path, stored_config
from adv_core.task import Task
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.metrics import OnMetrics

heap.compute_in_calling_thread()  # on import, since JAX reads it only as it starts


def train(
    config: ConfigDict,
    workdir: PathLike,
    *,
    data: Any = None,
    data_dir: PathLike | None = None,
    on_metrics: OnMetrics | None = None,
) -> Any:
    """Runs the config's whole recipe in `workdir`, or resumes it there, and returns the `Run`.

    Args:
      config: from `load_config`.
      workdir: the run folder, or gs://BUCKET/FOLDER. A mistake in the config or the data leaves it
        as it was.
      data: takes the place of the config's corpus. It is an iterable of texts, dicts or lists of
        messages, a data frame, or a dict of those by split.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
      on_metrics: gets each line of `metrics.jsonl` as it is written, on the first host. If it
        raises, training goes on.
    """
    if on_metrics is not None and not callable(on_metrics):
        raise UserError(f"on_metrics takes a function, not {on_metrics!r:.40}.")
    config = checked_config(config)  # a copy
    if data is not None:
        config.data.update(path=str(save_examples(data).resolve()), format="", encoding="utf-8")
        if "layout" in config.data:
            config.data.layout = "auto"  # another could merge the splits
    listener = _forgiving(on_metrics) if on_metrics and hosts.is_leader() else None
    return _train(config, RunFolder(workdir), optional_path(data_dir), listener, strict=True)


def resume(workdir: PathLike, overrides: Mapping[str, str], data_dir: PathLike | None) -> Run:
    """`train` under a run's own config, with keys changed as on the command line."""
    folder = RunFolder(workdir)
    config = with_overrides(stored_config(folder), overrides)
    return _train(checked_config(config), folder, optional_path(data_dir), None, strict=False)


def _forgiving(on_metrics: OnMetrics) -> OnMetrics:
    """`on_metrics`, with a warning for each kind of error. A tracker's outage must end no run."""
    reported = set()

    def call(line: dict[str, float]) -> None:
        try:
            on_metrics(line)
        except Exception as error:
            if type(error) not in reported:
                reported.add(type(error))
                say(f"Warning: on_metrics failed, and training goes on.\n{traceback.format_exc()}")

    return call


def _train(
    config: ConfigDict,
    folder: RunFolder,
    data_dir: Path | None,
    on_metrics: OnMetrics | None,
    *,
    strict: bool,
) -> Run:
    # Several commands may read one finished run at once, so that takes no lock.
    if not hosts.on_leader(lambda: is_finished(config, folder)):
        with folder.locked():
            if not hosts.on_leader(lambda: is_finished(config, folder)):
                plan = make_plan(config, folder, data_dir)
                return _carry_out(plan, folder, data_dir, on_metrics)
    run = finished_run(config, folder, data_dir, strict=strict)
    say(f"The run in {folder.name} is already finished.")
    return run


def _carry_out(
    plan: Plan, folder: RunFolder, data_dir: Path | None, on_metrics: OnMetrics | None
) -> Run:
    config, task = plan.config, plan.task
    folder.begin(config, plan.manifest, {} if plan.has_begun else _vocabulary_files(task))
    discard_derived = functools.partial(folder.discard_derived, task.result_files)
    if "max_eval_batches" in plan.changed:
        discard_derived()
    say(f"{task.summary}\nTraining on {backend.describe_devices()}, in {folder.name}.")
    trainer = Trainer(
        config, folder, plan.initial, discard_derived, on_metrics, plan.starting_weights
    )
    with contextlib.closing(trainer):
        task.recipe(trainer.fit)
    return _evaluate(task, trainer, config, folder, data_dir)


def _vocabulary_files(task: Task) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        task.save_vocabulary(scratch)
        files = filter(Path.is_file, sorted(scratch.rglob("*")))
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _evaluate(
    task: Task, trainer: Trainer, config: ConfigDict, folder: RunFolder, data_dir: Path | None
) -> Run:
    say("Evaluating.")
    step = _select(task, config, folder, trainer.progress)
    run = task.run_class(folder, config, step, data_dir)
    run.dataset = task.dataset
    about = {"step": trainer.progress.step, "selected_step": step, "parameters": run.parameters}
    run.results = about | task.results(run, finished=not trainer.cut_short)
    run.results |= {f"start_{name}": x for name, x in trainer.progress.start_metrics.items()}
    if step == 0 < trainer.progress.step:
        say(
            "The starting weights validate better, so they are selected. Try a lower "
            "optimizer.learning_rate. `export --step=last` writes the trained ones."
        )
    for key, value in flatten(run.results).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise diverged(f"its {key} is {value}")
    folder.write_results(run.results)
    folder.upload()
    return run


def _select(task: Task, config: ConfigDict, folder: RunFolder, progress: Progress) -> int:
    """The best validated step, or the last if it is unvalidated and turns out better."""
    if progress.best_step is None:
        return progress.step
    if progress.checks and progress.checks[-1][0] == progress.step:
        return progress.best_step
    weights_at = functools.partial(task.run_class.read_weights, folder, config)
    better = min(
        (progress.best_step, progress.step),
        key=lambda step: (task.validate(weights_at(step)).score, step == 0),
    )
    return hosts.on_leader(lambda: better)
