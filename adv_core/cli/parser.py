"""From the words of a command line to a command, its flags and its config overrides."""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from adv_core.cli.commands import (
    CONFIG_COMMANDS,
    EXPORT,
    LINES_OUTPUT,
    MEMBERS,
    REPORT,
    RUN_FLAGS,
    Command,
    Flag,
    task_commands,
)
from adv_core.config import describe_task, flatten, load_config, shipped_configs
from adv_core.errors import UserError, suggestion


class Invocation(NamedTuple):
    """A parsed command line."""

    command: Command
    flags: dict[str, Any]  # only those that were given
    overrides: dict[str, str]  # the text of each --config.KEY


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> Invocation:
    """Parses the arguments after the program's name, or prints help and exits."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        sys.exit(0)
    if arguments[0].startswith("-"):
        arguments = ["train", *arguments]
    name, *rest = arguments
    command = _find(name)
    parser = _Parser(
        f"advtext {name}",
        description=command.summary,
        epilog=f"example: advtext {name} {command.example}",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for flag in command.flags:
        parser.add_argument(f"--{flag.name}", dest=flag.name, **_argparse_settings(flag))
    namespace, extras = parser.parse_known_args(rest)
    flags = {}
    for flag in command.flags:
        values = getattr(namespace, flag.name, [])
        if len(values) > 1 and not flag.repeats:
            raise _repeated(f"--{flag.name}")
        if values:
            flags[flag.name] = values if flag.repeats else values[0]
    overrides = {}
    # A mistyped flag is reported before the required one that it was meant to be.
    for extra in extras:
        key, text = _override(extra, command, flags)
        if key in overrides:
            raise _repeated(f"--config.{key}")
        overrides[key] = text
    missing = [flag for flag in command.flags if flag.required and flag.name not in flags]
    if missing:
        parser.error(f"--{missing[0].name} is required")
    if "config" not in flags and "workdir" not in flags:
        parser.error("--config is required, or the --workdir of an existing run")
    return Invocation(command, flags, overrides)


def _find(name: str) -> Command:
    """The command of this name. If several tasks declare it, it has the flags of them all."""
    own = {command.name: command for command in (*CONFIG_COMMANDS, REPORT)}
    if name in own:
        return own[name]
    declared = [EXPORT, *itertools.chain(*task_commands().values())]
    named = [command for command in declared if command.name == name]
    if not named:
        names = [*own, *(command.name for command in declared)]
        hint = suggestion(name, names) or " See `advtext --help`."
        raise UserError(f"There is no command {name}.{hint}")
    flags = {flag.name: flag for command in named for flag in command.flags}
    for command in named:  # a flag is required only if every task requires it
        for optional in set(flags) - {flag.name for flag in command.flags if flag.required}:
            flags[optional] = dataclasses.replace(flags[optional], required=False)
    if named[0].line_by_line:
        flags[LINES_OUTPUT.name] = LINES_OUTPUT
    flags = {flag.name: flag for flag in RUN_FLAGS} | flags
    averages = any(command.averages for command in named)
    if averages:
        flags[MEMBERS.name] = MEMBERS
    return dataclasses.replace(
        named[0],
        summary="; or ".join(dict.fromkeys(command.summary for command in named)),
        flags=list(flags.values()),
        input_keys=[key for command in named for key in command.input_keys],
        averages=averages,
    )


def _argparse_settings(flag: Flag) -> dict[str, Any]:
    """Settings that collect a list of the flag's values, so that a repeat shows."""
    if flag.type is bool:
        return {"help": flag.help, "action": "append_const", "const": True}
    settings = {"help": flag.help, "action": "append", "type": flag.type, "choices": flag.choices}
    if flag.bare_value is not None:
        settings |= {"nargs": "?", "const": flag.bare_value}
    return settings


def _override(argument: str, command: Command, flags: dict[str, Any]) -> tuple[str, str]:
    """The key and text of a `--config.KEY=TEXT`. Any other argument is a mistake."""
    key, equals, text = argument.removeprefix("--config.").partition("=")
    applies = command in CONFIG_COMMANDS or ("input" in flags and key in command.input_keys)
    if not (applies and argument.startswith("--config.")):
        raise _unknown_flag(argument.partition("=")[0], command, flags)
    if not equals:
        raise UserError(f"{argument} needs its value after an equals sign: {argument}=VALUE.")
    return key, text


def _repeated(name: str) -> UserError:
    return UserError(f"{name} is given more than once. Keep the one that you mean.")


def _unknown_flag(name: str, command: Command, flags: dict[str, Any]) -> UserError:
    key = name.lstrip("-").removeprefix("config.")
    hint = suggestion(f"--{key}", [f"--{flag.name}" for flag in command.flags])
    has_config = command in CONFIG_COMMANDS and "config" in flags
    if has_config and key in flatten(load_config(flags["config"])):
        hint = f" Did you mean --config.{key}?"
    hint = hint or f" See `advtext {command.name} --help`."
    return UserError(f"{command.name} has no flag {name}.{hint}")


def _overview() -> str:
    groups: dict[str, Iterable[Command]] = {"commands": [*CONFIG_COMMANDS, REPORT, EXPORT]}
    groups |= {f"on a run of {describe_task(task)}": own for task, own in task_commands().items()}
    lines = ["usage: advtext [COMMAND] [flags]", "", "Adversarial training on text."]
    for title, commands in groups.items():
        lines += ["", f"{title}:"]
        for command in commands:
            lines.append(f"  {command.name:<10} {command.summary}")
            lines.append(f"{'':<15}advtext {command.name} {command.example}")
    lines += [
        "",
        f"configs: {', '.join(shipped_configs())}",
        "  Add :tiny for a run of seconds. Change any key with --config.KEY=VALUE.",
        "",
        "`advtext COMMAND --help` lists a command's flags.",
    ]
    return "\n".join(lines)
