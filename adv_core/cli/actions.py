"""What each command does. JAX is imported late, so that a mistake in a flag is reported at once."""

import contextlib
import gc
import importlib
import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.cli.commands import RUN_FLAGS, STEP
from adv_core.cli.parser import Invocation
from adv_core.cli.streaming import batches_as_they_come, batches_once_read, is_live
from adv_core.config import describe_task, find_task, load_config, split_config_name, with_overrides
from adv_core.data.cache import private_folder
from adv_core.devices.signals import acknowledged_interrupts
from adv_core.display import printing, say
from adv_core.errors import UserError
from adv_core.own_files import COMPARISON, is_standard_output, writing
from adv_core.storage import digest

# What JSON allows raw, though some readers end a line there, and what UTF-8 cannot hold.
_UNSAFE_IN_A_LINE = re.compile(r"[\x85\u2028\u2029\ud800-\udfff]")


def perform(invocation: Invocation) -> Any:
    """Runs a command, and returns what it has to print."""
    # Loading the file also defines any model of the user's that a run needs.
    config = load_config(invocation.flags["config"]) if "config" in invocation.flags else None
    actions = {
        "train": _train,
        "config": _config,
        "data": _data,
        "compare": _compare,
        "report": _report,
    }
    return actions.get(invocation.command.name, _call_method)(invocation, config)


@acknowledged_interrupts()
def _train(invocation: Invocation, config: ConfigDict | None) -> dict[str, Any]:
    _, flags, overrides = invocation
    if config is not None:
        config = with_overrides(config, overrides)
    workdir = flags.get("workdir") or _default_workdir(flags.get("config", ""))

    from adv_core.training import resume, train

    _keep_compiled_programs()
    if config is None:
        run = resume(workdir, overrides, flags.get("data_dir"))
    else:
        run = train(config, workdir, data_dir=flags.get("data_dir"))
    say(f"The run is in {workdir}.")
    return run.results


def _config(invocation: Invocation, config: ConfigDict | None) -> str:
    return json.dumps(_resolved(invocation, config).to_dict(), indent=2, ensure_ascii=False)


def _data(invocation: Invocation, config: ConfigDict | None) -> list[Any]:
    """Prints a split's examples as they come, and returns nothing more to print."""
    from adv_core.run import optional_path

    config, flags = _resolved(invocation, config), invocation.flags
    loader_class = find_task(config.task).run_class.loader_class
    if loader_class is None:
        raise UserError(f"The task {config.task} has no loader, so it cannot show its examples.")
    data_dir, split = optional_path(flags.get("data_dir")), flags.get("split", "train")
    with printing():
        for example in loader_class(config.data).examples(data_dir, split):
            print(_json_line(example))
    return []


def _resolved(invocation: Invocation, config: ConfigDict | None) -> ConfigDict:
    """The config, or else that of the run in `--workdir`, with the overrides and checked."""
    from adv_core.plan import checked_config
    from adv_core.run import stored_config
    from adv_core.workdir.folder import RunFolder

    if config is None:
        config = stored_config(RunFolder(invocation.flags["workdir"]))
        if not invocation.overrides:  # it was checked when it was stored, with any code of its own
            return config
    return checked_config(with_overrides(config, invocation.overrides))


@acknowledged_interrupts()
def _compare(invocation: Invocation, config: ConfigDict) -> str | list[str]:
    _, flags, overrides = invocation
    config = with_overrides(config, overrides)
    workdir = flags.get("workdir") or f"{_default_workdir(flags['config'])}-compare"
    if "jobs" in flags and "only" in flags:
        raise UserError("Give --jobs or --only, not both.")

    from adv_core.analysis.comparison import Comparison
    from adv_core.analysis.reporter import find_reporter
    from adv_core.analysis.search import describe_search
    from adv_core.analysis.verdict import answer, as_plain_text

    _keep_compiled_programs()
    seeds, vary, tune = flags.get("seeds", 3), flags.get("vary", []), flags.get("tune", [])
    data_dir, metric = flags.get("data_dir"), flags.get("metric")
    comparison = Comparison(config, workdir, seeds, vary, tune, data_dir, overrides, metric)
    if "jobs" in flags:
        commands = [_job(invocation, workdir, name) for name in comparison.runs_left()]
        say(f"Runs that can start now: {len(commands)}. Without --jobs, `compare` gathers them.")
        return commands
    if "only" in flags:
        comparison.train(flags["only"])
        return []
    record, reporter = comparison.finish(), find_reporter(config.task, metric)
    say(f"The comparison is in {Path(workdir, COMPARISON)}. `advtext report` draws it.")
    parts = answer(record, reporter)
    if record["search"]:
        parts += describe_search(record["search"], reporter)
    return as_plain_text(parts)


def _job(invocation: Invocation, workdir: str, run_name: str) -> str:
    """The same `compare` as a shell command for one run, whose config is then made the same way."""
    flags = invocation.flags | {f"config.{key}": x for key, x in invocation.overrides.items()}
    flags |= {"workdir": Path(workdir).expanduser().absolute(), "only": run_name}
    del flags["jobs"]
    words = [sys.executable, "-P", "-m", "adv_core.cli", "compare"]
    for name, given in flags.items():
        values = given if isinstance(given, list) else [given]
        words += [f"--{name}={value}" for value in values]
    if any("\n" in word for word in words):
        raise UserError("--jobs prints one command a line, so no flag may hold a line break.")
    return shlex.join(words)


def _report(invocation: Invocation, _: ConfigDict | None) -> str:
    from adv_core.analysis.report import write_report

    _keep_compiled_programs()
    return write_report(invocation.flags["workdir"], invocation.flags.get("data_dir"))


def _call_method(invocation: Invocation, _: ConfigDict | None) -> Any:
    """Opens the run, and calls its method of the command's name with the flags as keywords."""
    _import_for_good("adv_core.task")
    from adv_core.devices import hosts
    from adv_core.ensemble import join
    from adv_core.run import load_run

    command, flags, overrides = invocation
    _keep_compiled_programs(min_seconds=0.0)  # a short input's programs are all small
    step = None
    if STEP in command.flags:  # a task may have a --step of its own
        step = flags.pop("step", None)
    workdirs = flags.pop("workdir") if command.averages else [flags.pop("workdir")]
    runs = [load_run(workdir, data_dir=flags.get("data_dir"), step=step) for workdir in workdirs]
    run = join(runs) if len(runs) > 1 else runs[0]
    described = f"{run.folder.name} holds a run of {describe_task(run.config.task)}"
    if not hasattr(run, command.name):
        raise UserError(f"{described}, which has no command {command.name}.")
    method = getattr(run, command.name)
    if command.line_by_line and "output" in flags and "input" not in flags:
        raise UserError("--output takes the lines for an --input.")
    output = flags.pop("output", "-") if command.line_by_line and "input" in flags else None
    given = [flag for flag in command.flags if flag.name in flags and flag not in RUN_FLAGS]
    for flag in given:
        if (flag.read_as or flag.name) not in inspect.signature(method).parameters:
            raise UserError(f"{described}, whose {command.name} has no flag --{flag.name}.")
    keywords = {flag.name: flags[flag.name] for flag in given if not flag.read_as}
    paths = {flag.read_as: flags[flag.name] for flag in given if flag.read_as}
    run.inputs = list(paths.values())
    if "config" in flags:
        run.inputs.append(str(split_config_name(flags["config"])[0]))
    reading = with_overrides(run.config, run.input_defaults | overrides).data
    inputs = run.read_inputs(command.name, paths, reading)
    if output is not None:
        run.check_output(output)
        return _answer_lines(method, keywords | inputs, is_live(flags["input"]), output)
    keywords |= {keyword: list(items) for keyword, items in inputs.items()}
    if hosts.are_several():
        hosts.check_same({"a digest of the flags and input": digest([], sorted(keywords.items()))})
    return method(**keywords)


def _answer_lines(
    method: Callable[..., list[Any]], keywords: dict[str, Any], is_input_live: bool, output: str
) -> list[Any]:
    """Writes a method's result for each line, and returns nothing more to print.

    A file is read whole first, so that a fault in it comes before any work.
    """
    lines = keywords.pop("texts")
    is_numbered = "first_line" in inspect.signature(method).parameters

    def answers() -> Iterator[str]:
        first_line = 1
        for batch in batches_as_they_come(lines) if is_input_live else batches_once_read(lines):
            numbering = {"first_line": first_line} if is_numbered else {}
            yield as_text(method(texts=batch, **keywords, **numbering))
            first_line += len(batch)

    method(texts=[], **keywords)  # so that a bad flag is refused before a line is waited for
    if is_standard_output(output):
        with printing():
            for text in answers():
                print(text, end="", flush=True)
    else:
        with writing(output) as file:
            file.writelines(text.encode() for text in answers())
    return []


def as_text(result: Any) -> str:
    """A line for a result, or for each item of a list: a text as it is, and all else as JSON."""
    items = result if isinstance(result, list) else [result]
    lines = (x if isinstance(x, str) else _json_line(x) for x in items)
    return "".join(f"{line}\n" for line in lines)


def _json_line(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE_IN_A_LINE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _default_workdir(config_name: str) -> str:
    path, variant = split_config_name(config_name)
    return str(Path("runs", "-".join([path.stem, *sorted(filter(None, variant.split(",")))])))


def _import_for_good(module: str) -> None:
    """Imports a module that brings JAX, and hides all that this makes from the garbage collector.

    None of it is garbage, yet visiting it during the import and at exit takes half a second.
    """
    if "jax" in sys.modules or not gc.isenabled():  # the process is a caller's
        return
    gc.disable()
    try:
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def _keep_compiled_programs(min_seconds: float = 1.0) -> None:
    """Keeps on disk each program that takes so long to compile, unless the user has told JAX."""
    import jax

    # Only the first host would fill its cache, and hosts that compile a GPU program do it together.
    if not jax.config.values["jax_compilation_cache_dir"] and jax.process_count() == 1:
        with contextlib.suppress(UserError, OSError):  # some commands need no other cache
            jax.config.update("jax_compilation_cache_dir", str(private_folder("compiled")))
            if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
                jax.config.update("jax_persistent_cache_min_compile_time_secs", min_seconds)
