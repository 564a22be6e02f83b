"""Made-up numbers, placeholders, addresses and emoji: what a translation must keep."""

import random
import string
from collections import Counter
from collections.abc import Sequence

import regex

from adv_lm.nmt.data.pairs import Pair

# In a pattern, W is a name, N a number, L a letter, D a domain's ending, E an emoji and F a flag.
_PLACEHOLDERS = (
    "{W} {W} {W} {{W}} ${W} %{W} {N} {} {W:.NL} {W.W} $W %W% %(W)L %s %d %L %N$L %.NL %N %@ <W> "
    '</W> <W/> <L> <WN> [W] [[W]] @W #W &W; :W: `W` W_W __W__ \\L LN LL-N <W\tW="W"> {{\tW\t}}'
)
_ADDRESSES = (
    "W@W.D W.W@W.D WN@W-W.D W+W@W.W.D W.D www.W.D www.W-W.D/W http://W.D https://W.D/W "
    "https://www.W.D/W/N https://W.W.D/W-W.html https://W.D/W?W=N&L=W W://W.D:N/W#W /W/W.LLL"
)
_EMOJI = "E E E E EE E\ufe0f E\u200dE F"
_NUMBERS = (
    "0 00 00 000 000 0000 0000 00000 000000 00000000 0.0 00.00 0.000 0,00 0,000 00,000 0,000,000 "
    "0,000.00 0:00 00:00 00% 0.0% $00 €000 #000 -00 0/0 00-00 0.00.0 0000-00-00 00/00/0000 "
    "000-0000 +00-000-0000000 00°"
)
_DOMAINS = "com com org net edu gov io info de fr co.uk"
_PICTURES = [*range(0x2600, 0x27C0), *range(0x1F300, 0x1F700), *range(0x1F900, 0x1FB00)]
_FLAG_LETTERS = range(0x1F1E6, 0x1F200)
_NUMBER = regex.compile(r"\d+(?:[.,:/'’٫٬\xa0\u202f-]\d+| \d{3}\b)*")
_DIGIT = regex.compile(r"\d")


class Verbatim:
    """Makes up items, as each side of a corpus would write them.

    Args:
      sample: some of its pairs. They show how numbers are written, and give words for names.
    """

    def __init__(self, sample: Sequence[Pair]) -> None:
        words = regex.findall(r"\b[A-Za-z]{2,9}\b", " ".join(map(" ".join, sample)))
        self._words = sorted(set(words))
        self._numbers = number_layouts(sample)

    def item(self, chance: random.Random) -> Pair:
        """Returns an item for the source, and the same for the target."""
        kinds = [None, _PLACEHOLDERS, _ADDRESSES, _EMOJI]
        (patterns,) = chance.choices(kinds, weights=[7, 7, 3, 3])
        if patterns is None:
            source, target = chance.choice(self._numbers)
            digits = chance.choices(range(10), weights=[3, 2, *[1] * 8], k=len(source))
            return _with_digits(source, digits), _with_digits(target, digits)
        pattern = chance.choice(patterns.split(" ")).replace("\t", " ")
        text = "".join(self._fill(symbol, chance) for symbol in pattern)
        return text, text

    def tags(self, chance: random.Random) -> Pair:
        """Returns an opening tag, and its closing one."""
        name = self._fill(chance.choice("LLW"), chance)
        return f"<{name}>", f"</{name}>"

    def _fill(self, symbol: str, chance: random.Random) -> str:
        match symbol:
            case "W":
                words = [self._word(chance) for _ in range(chance.choice([1, 1, 1, 1, 2]))]
                return chance.choice(["", "_"]).join(words)
            case "N":
                return str(chance.randrange(10 ** chance.choice([1, 1, 2, 4])))
            case "L":
                return chance.choice(string.ascii_lowercase)
            case "D":
                return chance.choice(_DOMAINS.split())
            case "E":
                return chr(chance.choice(_PICTURES))
            case "F":
                return "".join(map(chr, chance.choices(_FLAG_LETTERS, k=2)))
        return symbol

    def _word(self, chance: random.Random) -> str:
        if self._words and chance.random() < 0.8:
            word = chance.choice(self._words)
        else:
            word = "".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, 6)))
        return chance.choices([word.lower(), word.capitalize(), word.upper()], [8, 1, 1])[0]


def number_layouts(sample: Sequence[Pair]) -> list[Pair]:
    """Returns how sources and their targets lay numbers out, with a zero for each digit.

    Those that the pairs lack are copied, unless they hold a character that the pairs rewrite.

    >>> layouts = number_layouts([("2.5 km", "2,5 km")])
    >>> ("0.0", "0,0") in layouts, ("00.00", "00.00") in layouts, ("0:00", "0:00") in layouts
    (True, False, True)
    """
    found: Counter[Pair] = Counter()
    for source, target in sample:
        in_target = {_digits(number): number for number in _NUMBER.findall(target)}
        for number in _NUMBER.findall(source):
            if _digits(number) in in_target:
                found[_layout(number), _layout(in_target[_digits(number)])] += 1
    kept: Counter[str] = Counter()  # for each character, how much oftener it stays than goes
    for (source, target), count in found.items():
        kept.update({mark: count if mark in target else -count for mark in source})
    copied = {one: one for one in _NUMBERS.split() if all(kept[mark] >= 0 for mark in one)}
    commonest = dict(pair for pair, _ in reversed(found.most_common(20)))
    return list((copied | commonest).items())


def _digits(number: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGIT.findall(number)))


def _layout(number: str) -> str:
    """Returns a number with each digit turned into its own script's zero."""
    return _DIGIT.sub(lambda digit: chr(ord(digit[0]) - int(digit[0])), number)


def _with_digits(layout: str, digits: Sequence[int]) -> str:
    remaining = iter(digits)
    return _DIGIT.sub(lambda zero: chr(ord(zero[0]) + next(remaining)), layout)
