"""From a config to a finished run: it is checked, planned, trained and evaluated."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.config import flatten, with_overrides
from adv_core.devices import backend, hosts
from adv_core.display import say
from adv_core.loop import Trainer
from adv_core.plan import Plan, checked_config, finished_run, is_finished, make_plan
from adv_core.progress import Progress, diverged
from adv_core.run import PathLike, Run, optional_path, stored_config
from adv_core.task import Task
from adv_core.workdir.folder import RunFolder


def train(config: ConfigDict, workdir: PathLike, *, data_dir: PathLike | None = None) -> Any:
    """Runs the config's whole recipe in `workdir`, or resumes it there, and returns the `Run`.

    Args:
      config: from `load_config`.
      workdir: the run folder, or gs://BUCKET/FOLDER. A mistake in the config or the data leaves it
        as it was.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
    """
    config = checked_config(config)
    return _train(config, RunFolder(workdir), optional_path(data_dir), strict=True)


def resume(workdir: PathLike, overrides: Mapping[str, str], data_dir: PathLike | None) -> Run:
    """`train` under a run's own config, with keys changed as on the command line."""
    folder = RunFolder(workdir)
    config = with_overrides(stored_config(folder), overrides)
    return _train(checked_config(config), folder, optional_path(data_dir), strict=False)


def _train(config: ConfigDict, folder: RunFolder, data_dir: Path | None, *, strict: bool) -> Run:
    # Several commands may read one finished run at once, so that takes no lock.
    if not hosts.on_leader(lambda: is_finished(config, folder)):
        with folder.locked():
            if not hosts.on_leader(lambda: is_finished(config, folder)):
                return _carry_out(make_plan(config, folder, data_dir), folder, data_dir)
    run = finished_run(config, folder, data_dir, strict=strict)
    say(f"The run in {folder.name} is already finished.")
    return run


def _carry_out(plan: Plan, folder: RunFolder, data_dir: Path | None) -> Run:
    config, task = plan.config, plan.task
    folder.begin(config, plan.manifest, {} if plan.has_begun else _vocabulary_files(task))
    discard_derived = functools.partial(folder.discard_derived, task.result_files)
    if "max_eval_batches" in plan.changed:
        discard_derived()
    say(f"{task.summary}\nTraining on {backend.describe_devices()}, in {folder.name}.")
    trainer = Trainer(config, folder, plan.initial, discard_derived)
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
    step = _select(task, folder, trainer.progress)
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


def _select(task: Task, folder: RunFolder, progress: Progress) -> int:
    """The best validated step, or the last if it is unvalidated and turns out better."""
    if progress.best_step is None:
        return progress.step
    if progress.checks and progress.checks[-1][0] == progress.step:
        return progress.best_step
    better = min(
        (progress.best_step, progress.step),
        key=lambda step: (task.validate(folder.checkpoints.weights(step)).score, step == 0),
    )
    return hosts.on_leader(lambda: better)
