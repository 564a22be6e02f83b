"""Runs the stages on a GPU, and gathers what they find in one JSON file.

A stage that fails or runs out of time keeps what it has measured, and the next one starts. With no
names, the stages that have passed are left out.

  tests      the losses, the step and resuming, in float32 and mixed precision
  attention  cuDNN's attention beside XLA's, on Multi30k
  steps      ptb_awd, wt2_mos and wmt14_base beside eager PyTorch
  loss       the large loss beside PyTorch, and in other chunks
  layer      an LSTM layer of 768 beside cuDNN's
  choices    CUDA graphs, unrolling, split-K, Triton and cuBLASLt, one at a time
  compiled   wmt14_base beside compiled PyTorch
  training   ptb_awd in the time that is left, with its curve

It needs no network or install if $ADVTEXT_DATA has ptb, wikitext-2 and multi30k. Beside JAX, Flax,
PyTorch and pytest, bring ml-collections, platformdirs, backports.zstd, tensorboardX, yasbd-lib and
retrie.
"""

# Only the standard library is imported here, so that a missing package is reported like any fault.
import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

_ROOT = Path(__file__).parents[2]
_ALL_SECONDS, _SECONDS_TO_STOP, _LAST_LINES = 1440, 15, 30

_TESTS = (
    "tests/adv_lm/test_losses.py",
    "tests/adv_lm/lstm/test_recurrence.py",
    "tests/adv_lm/test_optimizers.py",
    "tests/adv_core/test_step.py",
    "tests/adv_core/devices/test_backend.py",
    "tests/adv_lm/gpt/test_run.py",
)
# These need eight devices or a CPU's chunks, or compute nothing.
_FOR_CPUS = "transformations or tokens_by_vocabulary or for_tpu"


class Stage(NamedTuple):
    """A command that runs on its own."""

    seconds: int  # after which it is stopped
    arguments: list[str]  # of `python -m`
    is_endless: bool = False  # whether it is meant to be stopped


def stages(folder: Path, is_tiny: bool) -> dict[str, Stage]:
    """Returns the stages in order of importance. The last has the time that the others leave."""
    flags = [f"--folder={folder}", *(["--tiny"] if is_tiny else [])]
    cases = ["benchmarks.accelerator.cases", *flags, "--eager", f"--rounds={1 if is_tiny else 5}"]
    tests = ["pytest", "-q", *_TESTS, "-k", f"not ({_FOR_CPUS})"]
    if is_tiny:
        tests.append("--collect-only")  # `make test` runs them on a CPU
    elif importlib.util.find_spec("xdist"):
        tests += ["--numprocesses=auto", "--maxprocesses=8"]
    return {
        "tests": Stage(210, tests),
        "attention": Stage(120, [*cases, "attention"]),
        "steps": Stage(300, [*cases, "ptb_awd", "wt2_mos", "wmt14_base"]),
        "loss": Stage(180, [*cases, "loss", "loss_compiled", "loss_chunks"]),
        "layer": Stage(60, ["benchmarks.accelerator.layer", *flags]),
        "choices": Stage(300, [*cases, "lstm_choices", "transformer_choices"]),
        "compiled": Stage(180, [*cases, "wmt14_base_compiled"]),
        "training": Stage(450, ["benchmarks.accelerator.training", *flags], is_endless=True),
    }


def main(arguments: list[str] | None = None) -> None:
    """The command. It exits with 1 unless every stage that it was to run has passed."""
    options = _parse(arguments)
    folder, path = options.folder, options.report
    environment = _environment(folder, options.tiny)
    deadline = time.monotonic() + _ALL_SECONDS
    if not options.tiny:
        _check_for_gpu(environment)
    done = json.loads(path.read_bytes())["stages"] if path.exists() else {}
    planned = stages(folder, options.tiny)
    names = options.stages or [x for x in planned if done.get(x, {}).get("status") != "passed"]
    for name in names:
        seconds = min(planned[name].seconds, deadline - time.monotonic())
        if seconds > _SECONDS_TO_STOP:
            print(f"{name}, for at most {seconds:.0f} s", flush=True)
            log = folder / f"{name}.log"
            done[name] = run(planned[name]._replace(seconds=int(seconds)), environment, log)
            print(*done[name]["last_lines"], f"{name}: {done[name]['status']}\n", sep="\n")
        else:
            done[name] = {"status": "not started"}
        report = {"stages": done, **_results(folder)}
        path.write_text(json.dumps(report, indent=1), encoding="utf-8")
    print(f"The results are in {path}.")
    left = [f"{x} ({done[x]['status']})" for x in names if done[x]["status"] != "passed"]
    if left:
        raise SystemExit(f"The same command goes on with {', '.join(left)}.")


def run(stage: Stage, environment: dict[str, str], log: Path) -> dict[str, Any]:
    """Returns how a stage ended. None of its processes outlives it, to hold the GPU's memory."""
    began, command = time.monotonic(), [sys.executable, "-m", *stage.arguments]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=_ROOT, env=environment, process_group=0
        )
    try:
        status = "failed" if process.wait(stage.seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "passed" if stage.is_endless else "out of time"
    finally:
        process.terminate()  # at which training saves its state
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LAST_LINES:]
    return {"status": status, "seconds": round(time.monotonic() - began), "last_lines": lines}


def _results(folder: Path) -> dict[str, Any]:
    """Returns what the stages have written so far."""
    paths = [folder / f"{name}.json" for name in ("benchmark", "tiny", "layer")]
    results = {path.stem: json.loads(path.read_bytes()) for path in paths if path.exists()}
    metrics = folder / "ptb_awd" / "metrics.jsonl"
    if metrics.exists():
        *whole, _ = metrics.read_bytes().split(b"\n")  # the last may have been cut short
        results["training"] = [json.loads(line) for line in whole]
    return results


def _environment(folder: Path, is_tiny: bool) -> dict[str, str]:
    paths = [str(_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    if not importlib.metadata.entry_points(group="advtext.tasks"):
        _write_entry_points(folder / "site")
        paths.append(str(folder / "site"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # a stage's processes share the GPU
        "ADVTEXT_TEST_PLATFORM": "cpu" if is_tiny else "cuda",
    }
    if os.environ.get("ADVTEXT_DATA"):  # the stages start in another folder
        environment["ADVTEXT_DATA"] = str(Path(os.environ["ADVTEXT_DATA"]).absolute())
    return environment


def _write_entry_points(site: Path) -> None:
    """Makes the tasks known without `pip install`, whose build needs a network."""
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    about = f"Metadata-Version: 2.1\nName: advtext\nVersion: {project['version']}\n"
    info = site / "advtext.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "entry_points.txt").write_text("\n".join(lines), encoding="utf-8")
    (info / "METADATA").write_text(about, encoding="utf-8")


def _check_for_gpu(environment: dict[str, str]) -> None:
    """In a process apart, so that this one holds none of its memory."""
    if subprocess.call([sys.executable, "-c", "import jax; jax.devices('gpu')"], env=environment):
        raise SystemExit("JAX finds no GPU. --tiny rehearses the stages on a CPU.")


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    names = list(stages(Path(), is_tiny=False))
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(names)}")
    add("--tiny", action="store_true", help="a rehearsal on toy models, for a CPU")
    add("--folder", type=Path, default=Path("runs/accelerator"), help="for runs and logs")
    add("--report", type=Path, help="the results; by default, report.json in that folder")
    options = parser.parse_args(arguments)
    for name in set(options.stages) - set(names):
        parser.error(f"no stage {name}; there are {', '.join(names)}")
    options.folder = options.folder.absolute()
    if options.tiny:  # so that a rehearsal never passes for the real thing
        options.folder /= "tiny"
    options.report = options.report or options.folder / "report.json"
    for folder in (options.folder, options.report.parent):
        folder.mkdir(parents=True, exist_ok=True)
    return options


if __name__ == "__main__":
    main()
