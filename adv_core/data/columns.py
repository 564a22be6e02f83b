"""Which columns a task wants, and where they are among a file's."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from adv_core.data.cache import note
from adv_core.data.text import normalise
from adv_core.errors import UserError

Row = list[str]
Positions = Sequence[int | None]

_NUMBER = re.compile(r"[1-9]\d?")
_LOCALE = re.compile(r"(?<=^[a-z]{2})_(?!id)[a-z]{2}$|(?<=[a-z])(-([a-z]{2}|[a-z]{4}|\d{3}))+$")


class Record(NamedTuple):
    """The wanted columns of one row, and the number of its first line, or else of the row."""

    values: tuple[Any, ...]  # texts, unless the columns take lists
    line: int


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns that a task wants. Names match whatever their case and surrounding space.

    Attributes:
      required: alternative sets of names, the preferred first. Numbers are positions, from 1.
      optional: the names of further columns. One that is absent, or named "", reads as "".
      keys: the config keys that choose other columns.
      advice: the other cure that an error about the columns offers.
      hint: the sentence that ends a note about an absent optional column, if there is to be one.
      headerless: from the first rows of a table with no header, the columns' positions from 0.
      takes_lists: whether a cell may be a list, as a chat's messages are.
    """

    required: Sequence[tuple[str, ...]]
    optional: Sequence[str] = ()
    keys: str = ""
    advice: str = "data.format=lines reads every line as text."
    hint: str = ""
    headerless: Callable[[list[Row]], Positions | None] = lambda rows: None
    takes_lists: bool = False

    def numbered(self) -> Positions | None:
        """Returns the positions from 0, if the columns were chosen by number."""
        for names in self.required:
            if all(map(_NUMBER.fullmatch, names)):
                wanted = (*names, *self.optional)
                return [int(name) - 1 if _NUMBER.fullmatch(name) else None for name in wanted]
        return None

    def count_named(self, row: Sequence[str]) -> int:
        """Returns how many wanted columns a row names; 0 unless it names all the required ones."""
        required = self._required_among(row)
        return sum(bool(matches(name, row)) for name in (*required, *self.optional) if required)

    def positions(self, names: Sequence[str], where: object) -> Positions:
        """Returns where each wanted column is among a file's; None for an absent optional one."""
        if not self._required_among(names):
            raise self.missing_from(names, where)
        positions = []
        for name in (*self._required_among(names), *self.optional):
            found = matches(name, names)
            if len(found) > 1:
                raise UserError(f"{where} has {len(found)} columns named {name!r}. Keep one.")
            positions.append(found[0] if found else None)
        absent = [name for name in self.optional if name and not matches(name, names)]
        unused = [name for index, name in enumerate(names) if name and index not in positions]
        if self.hint and absent and unused:
            note(f"{where} has no column {absent[0]!r}. Not read: {listed(unused)}. {self.hint}")
        return positions

    def missing_from(self, names: Sequence[str], where: object) -> UserError:
        """Returns the error for a file whose columns are `names`."""
        missing = next((name for name in self.required[0] if not matches(name, names)), "")
        return UserError(
            f"{where} has no column {missing!r}. Its columns are {listed(names)}. Choose with "
            f"{self.keys}: by name or, if there is no header, by number from 1. {self.advice}"
        )

    def _required_among(self, names: Sequence[str]) -> tuple[str, ...]:
        return next((one for one in self.required if all(matches(n, names) for n in one)), ())


def alternatives(key: object) -> list[tuple[str, ...]]:
    """Returns a config key's value as one column's name, or else as several between commas."""
    return list(dict.fromkeys([(str(key),), tuple(map(str.strip, str(key).split(",")))]))


def fold(name: object) -> str:
    """Returns a name as it is compared: without its case and surrounding space."""
    return normalise(str(name)[:10_000]).strip().casefold()


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Returns the columns of that name or, failing any, of that language: `de-DE` is `de`."""
    wanted, *folded = map(fold, (wanted, *names))
    if wanted not in folded and len(wanted) <= 3:
        folded = [_LOCALE.sub("", name) for name in folded]
    return [index for index, name in enumerate(folded) if wanted and name == wanted]


def listed(names: Sequence[str]) -> str:
    """Returns the first few names or cells, for a message."""
    return ", ".join(repr(name.strip()[:30]) for name in names[:12]) or "none"
