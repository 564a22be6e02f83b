"""What a command is, the commands that every task has, and finding the tasks' own.

A task lists its commands under the `advtext.commands` entry points. Neither this module nor those
lists should import JAX, so that help and mistakes come at once.
"""

import dataclasses
import importlib.metadata
from collections.abc import Sequence

from adv_core.data.text import SPLITS

READING_KEYS = ("data.encoding", "data.format", "data.quoting")


@dataclasses.dataclass(frozen=True)
class Flag:
    """A command's `--name`, which the run's method gets as a keyword.

    Attributes:
      name: without the dashes.
      help: what `--help` says of it.
      type: `str`, `int`, `float`, or `bool` for a switch.
      required: whether the command needs it.
      choices: the values that it takes, if not any.
      repeats: whether it may be given several times, for a list. Any other flag is refused twice.
      bare_value: its value when it is given without one.
      read_as: for a file of input, the keyword under which the method gets what the file holds.
    """

    name: str
    help: str
    type: type = str
    required: bool = False
    choices: Sequence[str] | None = None
    repeats: bool = False
    bare_value: str | None = None
    read_as: str | None = None

    def as_required(self) -> "Flag":
        """The same flag, for a command that needs it."""
        return dataclasses.replace(self, required=True)


@dataclasses.dataclass(frozen=True)
class Command:
    """A command. One that a task declares opens `--workdir`, and calls the run's method `name`.

    Attributes:
      name: the word after `advtext`.
      summary: what it does, for `--help`.
      example: flags to show it with.
      flags: its own. A command on a run also takes `--workdir`, `--config` and `--data_dir`.
      input_keys: the config keys that say how to read its input, and that `--config.KEY` may set.
      line_by_line: whether the method gives one result for each line of `--input`. Such a command
        takes `--output`, and answers each line of a pipe as it comes. If the method has the keyword
        `first_line`, it gets the number of the first line that it is given.
      averages: whether it takes several `--workdir`s, as an ensemble.
    """

    name: str
    summary: str
    example: str
    flags: Sequence[Flag] = ()
    input_keys: Sequence[str] = READING_KEYS
    line_by_line: bool = False
    averages: bool = False


INPUT = Flag("input", "a file, or - for standard input", read_as="texts")
OUTPUT = Flag("output", "the file or folder to write, or - for standard output", required=True)
SPLIT = Flag("split", "the part of the run's corpus (default: test)", choices=SPLITS)
DISTRIBUTED = Flag(
    "distributed",
    "join the other hosts at ADDRESS:PORT,HOSTS,INDEX; on a TPU pod or Slurm it needs no value",
    bare_value="auto",
)
STEP = Flag("step", "a kept checkpoint's step, or last (default: the selected step)")

_CONFIG = Flag("config", "a config file or a shipped config's name, and any :variant")
_DEFINITIONS = Flag("config", "the run's config file, if that defines a part of its model")
_WORKDIR = Flag("workdir", "the run folder, or gs://BUCKET/FOLDER")
_DATA_DIR = Flag("data_dir", "the folder of named corpora (default: $ADVTEXT_DATA)")

LINES_OUTPUT = Flag("output", "a file to write the lines to (default: standard output)")
RUN_FLAGS = (_WORKDIR.as_required(), _DEFINITIONS, _DATA_DIR)
MEMBERS = Flag(
    "workdir", f"{_WORKDIR.help}; give several for their ensemble", required=True, repeats=True
)

# These start from a config, so `--config.KEY` may set any key.
CONFIG_COMMANDS = (
    Command(
        "train",
        "run a config's whole recipe, or resume a run folder (the default)",
        "--config=lm --config.data.path=my.txt --workdir=runs/mine",
        [_CONFIG, _WORKDIR, DISTRIBUTED, _DATA_DIR],
    ),
    Command(
        "config",
        "print a config, or a run's, with any overrides, as JSON; it trains nothing",
        "--config=lm:tiny --config.epochs=5",
        [_CONFIG, _WORKDIR],
    ),
    Command(
        "data",
        "print the examples of a config, or a run's, as JSON Lines; it trains nothing",
        "--config=lm --config.data.path=my.txt --split=valid",
        [
            _CONFIG,
            _WORKDIR,
            Flag("split", "the part of the corpus (default: train)", choices=SPLITS),
            _DATA_DIR,
        ],
    ),
    Command(
        "compare",
        "train paired runs over seeds, and say whether the adversary or a setting helps",
        "--config=lm --seeds=3 --vary=adversary.alpha=0,0.002,0.01",
        [
            _CONFIG.as_required(),
            _WORKDIR,
            Flag("seeds", "how many runs of each arm (default: 3)", int),
            Flag(
                "vary",
                "KEY=A,B: the arms, the first being the baseline (default: adversary off and on)",
                repeats=True,
            ),
            Flag("tune", "KEY=A,B: each arm takes the value that validates best", repeats=True),
            Flag("metric", "the validation score that decides, such as bleu or exact_match"),
            Flag("jobs", "print a shell command for each run that can start; train nothing", bool),
            Flag("only", "train only the run in this subfolder, as the commands of --jobs do"),
            _DATA_DIR,
        ],
    ),
)
REPORT = Command(
    "report",
    "write one HTML page on a comparison, a run, or several side by side",
    "--workdir=runs/lm --workdir=runs/lm-baseline",
    [dataclasses.replace(_WORKDIR, required=True, repeats=True), _DEFINITIONS, _DATA_DIR],
)
EXPORT = Command(
    "export",
    "write the word vectors in word2vec's text format",
    "--workdir=runs/lm --output=words.txt",
    [OUTPUT, STEP],
)


def task_commands() -> dict[str, Sequence[Command]]:
    """The commands that each installed task declares, by the task's name."""
    entries = importlib.metadata.entry_points(group="advtext.commands")
    return {name: entries[name].load() for name in sorted(entries.names)}
