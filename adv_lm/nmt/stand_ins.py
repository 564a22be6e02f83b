"""Stand-ins: single subwords that take the place of what a translation must keep.

A small model garbles a long number or an address, but it carries one subword across. Training
teaches it to, and a line whose translation has lost an item is translated again with stand-ins.
What the model drops even then is put in by its place in the source.
"""

import random
from collections import Counter
from collections.abc import Mapping

import regex
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from adv_lm.nmt.data.pairs import Pair
from adv_lm.tokenizers.subwords import Subwords, tidy

STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDE0)))  # Unicode leaves these for internal use

_CODE = r"""
    # An address starts only where a word does, which keeps the time linear.
      (?<![\p{Latin}\d_.+-])
      (?: \p{Latin}++:// [\p{Latin}\d.@-]++
        | (?:mailto:)? [\p{Latin}\d_.+-]++ @ [\p{Latin}\d-]++ (?:\.[\p{Latin}\d-]++)++
        | (?!\w\.\w\w\b(?!/)|\d\d?\.)  # p.ex. and 3.mai are no domains
          (?:[\p{Latin}\d_-]++\.){1,9} [a-z]{2,}+ (?![\p{Latin}\d]) )
      (?: [/?#:] (?: [^\s<>"()\[\]\p{ea=Wide}\p{ea=Fullwidth}] | \(\w*+\) )* )?
      (?<![\p{Punctuation}--[/)}_]])
    # Placeholders and tags.
    | \{\{ [^{}]{1,80}+ \}\} | [$%#]? \{ [^{}\s]{0,80}+ \} | `[^`\s]{1,80}+` | \\[nrt]
    | (?<!\d) % (?: [A-Z_]{2,}+%
                  | (?:\(\w++\)|\d++\$)? [-+#]? [\d.]*+ l{0,2} [a-zA-Z@] (?!\p{Latin}) )
    | (?<![\p{Latin}\d_:])
      (?: :[a-z_]{2,}+: | _*+ [A-Za-z\d]++ (?:_++[A-Za-z\d]*+)++ (?!\p{Latin}) )
    | </? [A-Za-z\d][\w:.-]*+ (?:\s++ [\w:-]++ = (?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++))*+ \s*+ /?>
    | (?<![\p{Latin}\d]) [$@#] [\p{Latin}_] [\p{Latin}\d_]++
    # Emoji with their modifiers, and a stand-in that the text already has.
    | (?: (?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|.\uFE0F) \X )++
    | [\uFDD0-\uFDDF]
"""
_THOUSANDS = r"[,.'’٬\p{Zs}] (?=\d{3}(?!\d))"
_NUMBER = rf"(?: \d{{1,3}}+ (?:{_THOUSANDS} \d{{3}})++ | \d++ ) (?:[.,٫]\d++)*+"
_FLAGS = regex.VERBOSE | regex.VERSION1
_ITEM = regex.compile(rf"{_CODE} | (?P<number>{_NUMBER})", _FLAGS)
# Items that belong together, such as the numbers of a date.
_GROUP = regex.compile(rf"{_CODE} | [\p{{Sc}}#]? {_NUMBER} (?:[:/-]{_NUMBER})*+ %?", _FLAGS)
# What one stand-in replaces. Decimal and thousands marks stay, so that the model may change them.
_PART = regex.compile(rf"{_CODE} | \d++ (?:[:/-]\d++)*+", _FLAGS)
_GAP = regex.compile(rf"(?:{_GROUP.pattern})(*SKIP)(*FAIL) | (?=\s|\p{{STerm}}$)", _FLAGS)
_THOUSANDS_MARK = regex.compile(_THOUSANDS, regex.VERBOSE)
_UP_TO_STAND_IN = regex.compile(f"([^{STAND_INS}]*)([{STAND_INS}]?)")
_SMALL = {str(number) for number in range(21)}
# Other languages write other digits for these: 5000万 is 50 million, and 3 pm is 15 Uhr.
_LARGE_UNIT = regex.compile(r"(?i)\d\s?(?:[百千万萬亿億兆천만억]|lakh|crore|लाख|करोड़|লাখ|কোটি)")
_TIME_OF_DAY = regex.compile(r"(?i)(?<![\d.,:])(?:1[0-2]|0?\d)(?:[:.]\d\d)?\s?[ap]\.?m\b")
_ON_A_CLOCK = regex.compile(r"[0-5]?\d(?:\.[0-5]\d)?")


def with_stand_ins(subwords: Subwords) -> Subwords:
    """Returns the subwords, and one more for each stand-in."""
    model = ModelProto.FromString(subwords.model)
    for stand_in in STAND_INS:
        if stand_in not in subwords.tokens:
            model.pieces.add(piece=stand_in)
    return Subwords(model.SerializeToString(), subwords.lowercase)


def has_stand_ins(subwords: Subwords) -> bool:
    """Whether each stand-in is a subword."""
    return set(STAND_INS) <= set(subwords)


def masked_pair(pair: Pair, chance: random.Random) -> Pair:
    """Returns a pair for training, with a random stand-in for most items that both sides have."""
    in_source, in_target = (Counter(_PART.findall(text)) for text in pair)
    shared = [part for part in in_source if in_source[part] == in_target[part]]
    parts = [part for part in shared if chance.random() < 0.9 for _ in range(in_source[part])]
    originals = dict(zip(chance.sample(STAND_INS, len(STAND_INS)), parts, strict=False))
    return masked(pair[0], originals), masked(pair[1], originals)


def lost_items(source: str, translation: str) -> set[str]:
    """Returns the source's items that a translation has too seldom or too often.

    >>> sorted(lost_items("Bus 318 takes {name} 2.5 km.", "Bus 3188 bringt {Name} 2,5 km weit."))
    ['318', '{name}']
    """
    wanted = Counter(_items(source))
    if not wanted:
        return set()
    found = Counter(_items(translation))
    differing = {item for item in wanted if found[item] != wanted[item]}
    return differing - _rewritten(source, translation)


def choose_stand_ins(source: str, translation: str) -> dict[str, str]:
    """Returns the text that each stand-in should replace. There are none if nothing is lost.

    Items that were kept get one too, while any are left, since a second try might lose them.
    """
    lost = lost_items(source, translation)
    if not lost:
        return {}
    rewritten = _rewritten(source, translation)
    groups = [one for one in _GROUP.findall(source) if not rewritten.issuperset(_items(one))]
    # A stand-in that the source has comes first, or it could not be told from ours.
    groups.sort(key=lambda one: (one not in STAND_INS, lost.isdisjoint(_items(one))))
    parts = [part for one in groups for part in _PART.findall(one)]
    return dict(zip(STAND_INS, parts, strict=False))


def masked(text: str, originals: Mapping[str, str]) -> str:
    """Returns a text in which each stand-in has replaced one occurrence of its original."""
    unused = dict(originals)

    def replace(found: regex.Match[str]) -> str:
        stand_in = next((one for one, part in unused.items() if part == found[0]), None)
        if stand_in is None:
            return found[0]
        del unused[stand_in]
        return stand_in

    return _PART.sub(replace, text)


def restored(translation: str, originals: Mapping[str, str]) -> str:
    """Returns a translation with the originals put back, each at its stand-in's first place.

    One that would run into its neighbour, as an address does into a word, is set off by spaces.
    """
    unused, text, spans = dict(originals), "", []
    for words, stand_in in _UP_TO_STAND_IN.findall(translation):
        original = unused.pop(stand_in, "")
        text += words + original
        if original:
            spans.append((len(text) - len(original), len(text)))
    for start, end in reversed(spans):
        if (start, end) not in (part.span() for part in _PART.finditer(text)):
            text = f"{text[:start]} {text[start:end]} {text[end:]}"
    return tidy(text)


def completed(source: str, translation: str) -> str:
    """Returns a translation with the items that it lacks, each as far along as in the source.

    >>> completed("Ask {name} at 7:45 today, or %s.", "Frag heute um, oder.")
    'Frag {name} heute 7:45 um, oder %s.'
    """
    dropped = _dropped_groups(source, translation)
    if not dropped:
        return translation
    gaps = [0, *(gap.start() for gap in _GAP.finditer(translation)), len(translation)]
    before = sum(len(group[0]) for group in dropped)  # the dropped characters before a group
    scale = len(translation) / max(1, len(source) - before)
    for group in reversed(dropped):
        before -= len(group[0])
        place = scale * (group.start() - before)
        gap = min(gaps, key=lambda gap: abs(gap - place))
        spaced = f" {group[0]}" if gap else f"{group[0]} "
        translation = translation[:gap] + spaced + translation[gap:]
    return tidy(translation)


def _dropped_groups(source: str, translation: str) -> list[regex.Match[str]]:
    """Returns the source's groups with a lost item. Of equal ones, the first count as kept."""
    lost = lost_items(source, translation)
    if not lost:
        return []
    dropped, unmatched = [], Counter(_items(translation))
    for group in _GROUP.finditer(source):
        items = Counter(_items(group[0]))
        if not lost.isdisjoint(items - unmatched):
            dropped.append(group)
        unmatched -= items
    return dropped


def _items(text: str) -> list[str]:
    return [_spelling(found) for found in _ITEM.finditer(text)]


def _spelling(item: regex.Match[str]) -> str:
    """Returns an item as it is, but a number in ASCII digits and with only decimal points."""
    if not item["number"]:
        return item[0]
    characters = _THOUSANDS_MARK.sub("", item[0])
    return "".join(str(int(one)) if one.isdecimal() else "." for one in characters)


def _rewritten(source: str, translation: str) -> set[str]:
    """Returns the source's numbers that the translation lacks, but may have a right to.

    A small one may be a word ("3rd", "dritte"), unless a new number shows that it was garbled.
    """
    wanted, found = (Counter(filter(_is_number, _items(text))) for text in (source, translation))
    missing, new = set(wanted - found), found - wanted
    both = f"{source} | {translation}"
    if _LARGE_UNIT.search(both):
        return missing
    if _TIME_OF_DAY.search(both):
        return set(filter(_ON_A_CLOCK.fullmatch, missing))
    return set() if new else missing & _SMALL


def _is_number(spelling: str) -> bool:
    return spelling.replace(".", "").isdecimal()
