"""Splitting a line into sentences, and joining sentences into a line, in any script."""

import functools
import itertools
from collections.abc import Iterable

import regex
import yasbd

from adv_lm.scoring import primary_code

# A mark that may end a sentence, and any closing quotes.
_POSSIBLE_END = regex.compile(
    r"""
    # The marks of most scripts end a sentence wherever they stand, but not within a number.
    (?!(?<=\d)．\d) (?P<mark>[[\p{Sentence_Terminal}།]--\p{ASCII}])
    [\p{Sentence_Terminal}།\p{Pe}\p{Pf}]* (?:[\p{Pi}"']+(?=\s))?
    # ASCII's also occur in numbers and addresses, so a space must follow,
    | (?P<mark>[.!?;]) [\p{Pe}\p{Pf}\p{Pi}"']*+ (?:\s»)? (?=\s)
    # unless it was only forgotten before a capitalised word.
    | (?<=[\p{Ll}\d\p{Pe}]{2}) (?P<mark>[.!?]) (?=\p{Lu}\p{Ll}*+,?\s)
    """,
    regex.VERBOSE | regex.VERSION1,
)
_CONTEXT = 40  # characters on each side of a mark
_FROM_NEXT_WORD = regex.compile(r"[\p{Letter}\p{Number}].*")
# A Chinese or Japanese character or mark, and any closing quotes. It is matched from the end.
_UNSPACED_END = regex.compile(
    r"""[[\p{ea=Wide}\p{ea=Fullwidth}\p{ea=Halfwidth}]--[\p{Hangul}\p{So}]][\p{Pf}"'…]*""",
    regex.REVERSE | regex.VERSION1,
)
_HANGUL = regex.compile(r"\p{Hangul}")


def split_sentences(line: str, language: str) -> list[str]:
    """Splits a line after each sentence's final mark and closing quotes.

    >>> split_sentences("Dr. Rao is 3.5 km away. यह दूर है। 很远。走吧！", "en")
    ['Dr. Rao is 3.5 km away.', 'यह दूर है।', '很远。', '走吧！']
    """
    is_lower = line.islower()
    ends = [one.end() for one in _POSSIBLE_END.finditer(line) if _is_end(one, language, is_lower)]
    parts = (line[start:end].strip() for start, end in itertools.pairwise([0, *ends, len(line)]))
    return list(filter(None, parts))


def _is_end(found: regex.Match[str], language: str, is_lower: bool) -> bool:
    """Whether a mark ends a sentence, and not an abbreviation or an ordinal, as yasbd judges.

    It sees only the words around the mark. On a whole line it takes quadratic time, keeps quoted
    sentences together, and cuts at what looks like a list's numbers.
    """
    line, mark_end = found.string, found.end("mark")
    following = _FROM_NEXT_WORD.search(line, found.end(), found.end() + _CONTEXT)
    if not following or not found["mark"].isascii():
        return True
    before, after = line[max(0, mark_end - _CONTEXT) : mark_end], following[0]
    if is_lower or before.endswith(" ."):  # lower-cased or tokenised, so case is no evidence
        after = after.capitalize()
    return len(before) in _detector(language).detect(f"{before} {after}")


@functools.cache
def _detector(language: str) -> yasbd.BoundaryDetector:
    """The language's rules, or else those of English."""
    code, known = primary_code(language), set(yasbd.get_supported_langs()) - {"auto"}
    return yasbd.BoundaryDetector(code if code in known else "en", preserve_quote_and_paren=False)


def join_sentences(sentences: Iterable[str]) -> str:
    """Joins sentences with spaces, except in Chinese and Japanese, which write none.

    >>> join_sentences(["很远。", "走吧！"]), join_sentences(["Far.", "", "Go!"])
    ('很远。走吧！', 'Far. Go!')
    """
    parts: list[str] = []
    for sentence in filter(None, sentences):
        if parts and (not _UNSPACED_END.match(parts[-1]) or _HANGUL.match(sentence)):
            parts.append(" ")
        parts.append(sentence)
    return "".join(parts)
