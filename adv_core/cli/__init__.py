"""The `advtext` command. Results go to standard output, and all else to standard error."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adv_core.cli.actions import as_text, perform
from adv_core.cli.parser import parse
from adv_core.display import printing, say, say_on_any_host
from adv_core.errors import UserError
from adv_core.own_files import is_standard_output


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command. A user's mistake exits with status 2 and no traceback."""
    if sys.stderr is None:  # it was closed, and the next file to be opened would take its place
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        invocation = parse(sys.argv[1:] if arguments is None else arguments)
        with _among_hosts(invocation.flags.pop("distributed", None)) as is_leader:
            result = perform(invocation)
        if is_leader:
            _print(result, invocation.flags.get("output"))
    except (UserError, OSError) as error:
        say_on_any_host(f"advtext: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def _among_hosts(address: str | None) -> Iterator[bool]:
    """Joins the other hosts, if there are any, and yields whether this one prints the results."""
    if address is None:
        yield True
        return
    from adv_core.devices import hosts

    with hosts.joined(address):
        yield hosts.is_leader()


def _print(result: Any, output: str | None) -> None:
    if output is not None and is_standard_output(output):
        say(as_text(result).rstrip())  # a summary, which must not join the output
        return
    with printing():
        sys.stdout.write(as_text(result))
