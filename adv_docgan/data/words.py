"""A text's words, and a word's character n-grams."""

import operator
import unicodedata

import regex

# Addresses, paths and hyphenated names stay whole, so that their parts (edu, com) do not count as
# words. Unlike `re`, `regex` keeps combining marks inside a word.
_WORD = regex.compile(r"\w+(?:[-.@/]\w+)*")
_LETTERS = regex.compile(r"[\p{L}\p{M}]+")
_UNSPACED = regex.compile(
    r"([\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]+)"
)
_CHARACTER = regex.compile(r"\X")  # with its marks
# What an apostrophe leaves of "didn't" or "we'll".
_FRAGMENT = regex.compile(r"(are|could|did|do|does|had|has|have|is|should|was|were|would)n|ll|ve")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
# NFKC would turn ™ or a footnote's ¹ into part of the word before it.
_SYMBOL = regex.compile(r"(?![\w\p{Han}])[\p{S}\p{No}]")
_MAX_SPELLED_LENGTH = 40  # a longer word is an address or encoded data


def fold(text: str) -> str:
    r"""Returns a text in plain spelling: NFKC, with no symbols or invisible characters.

    >>> fold("bene\ufb01\u00adciary \uff30IN™.")
    'beneficiary PIN .'
    """
    if text.isascii():
        return text
    visible = _INVISIBLE.sub("", text)
    return unicodedata.normalize("NFKC", _SYMBOL.sub(" ", visible))


def lower(text: str, word_rule: str) -> str:
    """Lower case. Python's own would turn the Turkish İ into an i with a second dot."""
    return (text if word_rule == "english" else text.replace("İ", "i")).lower()


def tokenise(text: str, word_rule: str = "any") -> list[str]:
    """The words of a text, in lower case.

    In a script without spaces, each character and each pair of them counts as a word too.

    >>> tokenise("Ask me@host.example: it's well-known in İzmir.")
    ['ask', 'me@host.example', 'it', 's', 'well-known', 'in', 'izmir']
    >>> tokenise("用GPU训练吧")
    ['gpu', '用', '训', '练', '吧', '训练', '练吧', '训练吧']
    """
    text = lower(text, word_rule)
    if word_rule == "english" or text.isascii():
        return _WORD.findall(text)
    parts = _UNSPACED.split(text)
    words = _WORD.findall(" ".join(parts[::2]))
    for run in _WORD.findall(" ".join(parts[1::2])):
        characters = _CHARACTER.findall(run)
        words += [*characters, *map(operator.add, characters, characters[1:])]
        words += [run] if len(characters) > 2 else []
    return words


def ngrams_of(word: str, size: int) -> list[str]:
    """The runs of `size` characters in <word>; none if that is the whole of it, or for size 0.

    >>> ngrams_of("card", 4), ngrams_of("up", 4)
    (['<car', 'card', 'ard>'], [])
    """
    if not 0 < size < len(word) + 2 or len(word) > _MAX_SPELLED_LENGTH or _UNSPACED.match(word):
        return []
    marked = f"<{word}>"
    return [marked[start : start + size] for start in range(len(marked) - size + 1)]


def is_plain(word: str) -> bool:
    """Whether a word can name a topic: it is whole, and two or more letters alone."""
    return len(word) > 1 and bool(_LETTERS.fullmatch(word)) and not _FRAGMENT.fullmatch(word)
