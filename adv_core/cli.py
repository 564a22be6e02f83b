"""The `advtext` command. Results go to standard output, and all else to standard error."""

import argparse
import contextlib
import copy
import inspect
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from adv_core.config import flatten, load_config, override, shipped_configs, split_config_name
from adv_core.display import say
from adv_core.errors import UserError, suggestion
from adv_core.storage import cache_folder
from adv_core.text_files import SPLITS

# The keys that say how to read --input. The run's own hold by default, but for the encoding.
_INPUT_KEYS = ("data.encoding", "data.text_column", "data.label_column")

_FLAGS: dict[str, dict[str, Any]] = {
    "config": {"help": "a config file or a shipped config's name, and any :variant"},
    "workdir": {"help": "the run folder, or gs://BUCKET/FOLDER"},
    "data_dir": {"help": "the folder of named corpora (default: $ADVTEXT_DATA)"},
    "distributed": {
        "nargs": "?",
        "const": "auto",
        "metavar": "ADDRESS:PORT,HOSTS,INDEX",
        "help": "join the other hosts; on a TPU pod it needs no value",
    },
    "input": {"help": "a file, or - for standard input; --config.data.encoding applies to it"},
    "split": {"choices": SPLITS, "help": "the part of the run's corpus (default: test)"},
    "dynamic": {"action": "store_true", "help": "adapt to the text while scoring it"},
    "tune": {
        "action": "store_true",
        "help": "first search --dynamic's settings on validation data",
    },
    "baselines": {"action": "store_true", "help": "also score TF-IDF and LSA on the same words"},
    "reference": {"help": "a file with the right translation of each line of --input"},
    "against": {"help": "another run folder, to compare with by the paired bootstrap"},
    "beam": {"type": int, "help": "the search's width; 1 is greedy (default: the config's)"},
    "n_best": {"type": int, "help": "print so many translations of each line, as JSON"},
    "output": {"help": "the file to write"},
    "query": {"help": "the text to search with"},
    "top": {"type": int, "help": "how many to list (default: 10)"},
    "prompt": {"help": "the text to continue"},
    "length": {"type": int, "help": "how many tokens to add (default: 100)"},
    "temperature": {"type": float, "help": "0 takes the likeliest word (default: 1)"},
    "seed": {"type": int, "help": "the sample's seed (default: the run's)"},
}

# Each command's purpose, example and flags; a star marks those it needs. All but `train` call the
# run's method of the same name, with the flags as keywords and what --input holds as `texts`.
_COMMANDS = {
    "train": (
        "run a config's whole recipe, or resume it (the default)",
        "--config=lm --config.data.path=my.txt --workdir=runs/mine",
        "config* workdir distributed",
    ),
    "evaluate": (
        "print a run's figures as JSON",
        "--workdir=runs/lm --split=valid",
        "workdir* split input dynamic tune reference beam against baselines distributed",
    ),
    "score": (
        "print each line's log-probability as JSON",
        "--workdir=runs/lm --input=lines.txt",
        "workdir* input*",
    ),
    "generate": (
        "sample text",
        '--workdir=runs/lm --prompt="the value of"',
        "workdir* prompt length temperature seed",
    ),
    "translate": (
        "print one translation for each line",
        "--workdir=runs/nmt --input=german.txt",
        "workdir* input* beam n_best",
    ),
    "embed": (
        "write each document's vector, and its source",
        "--workdir=runs/adm --input=posts.csv --output=posts.npy",
        "workdir* input* output*",
    ),
    "search": (
        "print the training documents nearest to a text",
        '--workdir=runs/adm --query="close the socket"',
        "workdir* query* top",
    ),
    "topics": ("print each hidden unit's strongest words", "--workdir=runs/adm", "workdir* top"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command. A user's mistake exits with status 2 and no traceback."""
    try:
        command, flags, overrides = _parse(list(sys.argv[1:] if arguments is None else arguments))
        with _among_hosts(flags.pop("distributed", None)) as is_leader:
            is_train = command == "train"
            result = _train(flags, overrides) if is_train else _use_run(command, flags, overrides)
        if is_leader:
            _print(result)
    except BrokenPipeError:  # the reader has had enough; keep Python's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"advtext: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def _among_hosts(place: str | None) -> Iterator[bool]:
    if place is None:
        yield True
        return
    from adv_core import hosts

    with hosts.joined(place):
        yield hosts.is_leader()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parse(arguments: list[str]) -> tuple[str, dict[str, Any], dict[str, str]]:
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(_overview())
        sys.exit(0)
    command = "train" if arguments[0].startswith("-") else arguments.pop(0)
    if command not in _COMMANDS:
        hint = suggestion(command, _COMMANDS) or " See `advtext --help`."
        raise UserError(f"There is no command {command}.{hint}")
    purpose, example, listed = _COMMANDS[command]
    required = {name.rstrip("*"): name.endswith("*") for name in [*listed.split(), "data_dir"]}
    parser = _Parser(
        f"advtext {command}",
        description=purpose,
        epilog=f"example: advtext {command} {example}",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name in required:
        parser.add_argument(f"--{name}", **_FLAGS[name])
    namespace, extras = parser.parse_known_args(arguments)
    # A mistyped flag is reported before the needed one that it was meant to be.
    overrides = {}
    for extra in extras:
        key, _, text = extra.removeprefix("--config.").partition("=")
        applies = command == "train" or ("input" in namespace and key in _INPUT_KEYS)
        if not (applies and extra.startswith("--config.")):
            raise UserError(_unknown_argument(extra, command, required, namespace))
        if "=" not in extra:
            raise UserError(f"{extra} needs its value after an equals sign: {extra}=VALUE.")
        overrides[key] = text
    if missing := [name for name in required if required[name] and name not in namespace]:
        parser.error(f"--{missing[0]} is required")
    return command, vars(namespace), overrides


def _unknown_argument(
    argument: str, command: str, flags: Iterable[str], namespace: argparse.Namespace
) -> str:
    name = argument.partition("=")[0]
    key = name.lstrip("-").removeprefix("config.")
    hint = suggestion(f"--{key}", [f"--{flag}" for flag in flags])
    if "config" in namespace and key in flatten(load_config(namespace.config)):
        hint = f" Did you mean --config.{key}?"
    return f"{command} has no flag {name}.{hint or f' See `advtext {command} --help`.'}"


def _overview() -> str:
    commands = "".join(
        f"\n  {name:<11}{purpose}\n  {'':<11}  advtext {name} {example}"
        for name, (purpose, example, _) in _COMMANDS.items()
    )
    return (
        f"usage: advtext [COMMAND] [flags]\n\nAdversarial training on text.\n\ncommands:{commands}"
        f"\n\nconfigs: {', '.join(shipped_configs())}\n"
        "  Add :tiny for a run of seconds. Change any key with --config.KEY=VALUE.\n\n"
        "`advtext COMMAND --help` lists a command's flags."
    )


def _train(flags: dict[str, Any], overrides: dict[str, str]) -> dict[str, Any]:
    config = load_config(flags["config"])
    for key, text in overrides.items():
        override(config, key, text)
    path, variant = split_config_name(flags["config"])
    name = "-".join([path.stem, *sorted(filter(None, variant.split(",")))])
    workdir = flags.get("workdir") or Path("runs", name)

    from adv_core.training import train  # only now, so that mistakes are reported at once

    _keep_compiled_programs()
    run = train(config, workdir, data_dir=flags.get("data_dir"))
    say(f"The run is in {workdir}.")
    return run.results


def _use_run(command: str, flags: dict[str, Any], overrides: dict[str, str]) -> Any:
    from adv_core.training import load_run

    _keep_compiled_programs()
    run = load_run(flags.pop("workdir"), data_dir=flags.pop("data_dir", None))
    described = f"{run._folder.name} holds a run of the task {run.config.task}"
    if not hasattr(run, command):
        raise UserError(f"{described}, which has no command {command}.")
    method = getattr(run, command)
    if "input" in flags:
        config = copy.deepcopy(run.config)
        for key, text in ({"data.encoding": "utf-8"} | overrides).items():
            override(config, key, text)
        flags["texts"] = run.read_input(flags.pop("input"), config.data)
        if "reference" in flags:
            flags["reference"] = run.read_input(flags["reference"], config.data)
    if unknown := sorted(set(flags) - set(inspect.signature(method).parameters)):
        raise UserError(f"{described}, whose {command} has no flag --{unknown[0]}.")
    result = method(**flags)
    run._folder.upload(prune=False)
    return result


def _keep_compiled_programs() -> None:
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))


def _print(result: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale
    for item in result if isinstance(result, list) else [result]:
        print(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False))
    sys.stdout.flush()
