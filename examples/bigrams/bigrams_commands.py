"""The task's commands. This module imports no JAX, so that `--help` answers at once."""

from adv_core.cli.commands import Command, Flag

COMMANDS = [
    Command(
        name="follow",
        summary="print the likeliest byte after a text",
        example="--workdir=runs/bigrams --text=th",
        flags=[Flag("text", "the text to continue", required=True)],
    )
]
