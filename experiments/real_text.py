"""How a translator copes with real text: capitals, no full stop, and things that it must keep.

    python -m experiments.real_text runs/multi30k --split=valid

The items here are not from the generator that training uses. Each figure of kept items is given
for three stages: the model's first try, which is what an export gives; with the second try, which
is what `evaluate` scores; and `translate`, which also puts in what the model dropped.
"""

import argparse
import functools
import json
import random
import re
from pathlib import Path
from typing import Any

import sacrebleu

import adv_core

ITEMS = {
    "numbers": """
        318 7 42 66 100 101 747 999 1000 1984 2024 2500 8080 10115 90210 123456 1000000 4711 0815
        3.14 0.5 19.99 98.6 12,500 7:45 23:59 24/7 15% $250 #12 1914-1918 2021-03-15 555-0199""",
    "placeholders": """
        {name} {count} {0} {1} {user_name} {firstName} {city} {{title}} ${total} %s %d %1$s %2$d
        %.2f %(file)s %@ <b> </b> <br/> <em> <x1> [link] $HOME @maria #weekend {ORDER_ID} {}""",
    "addresses": """
        ana@example.org john.smith@mail.example.com support@shop24.example info@my-school.example
        https://example.com www.example.org/help http://docs.example.net/guide/start.html
        https://example.org/watch?v=42 example.com/blue-dog https://shop.example/cart/1093""",
    "emoji": "🙂 😂 👍 🎉 ❤️ 🐶 🔥 ✅ ☀️ 🚲 🤔 🥳 👍🏽 🇩🇪 😍😍 ⭐ 👩‍🚀",
}


def with_item(sentence: str, item: str, chance: random.Random) -> str:
    """Returns a sentence with an item before, between or after its words."""
    words = sentence.split()
    words.insert(chance.randint(0, len(words)), item)
    return " ".join(words)


def is_kept(item: str, translation: str) -> bool:
    """Whether a translation has the item once. A number may take the other language's separators.

    >>> is_kept("3.14", "etwa 3,14 m"), is_kept("318", "Bus 3188"), is_kept("%s", "%s %s")
    (True, False, False)
    """
    pattern = re.escape(item)
    if re.fullmatch(r"[\d.,]+", item):
        pattern = r"[.,\s]".join(re.split(r"[.,]", item))
    return len(re.findall(rf"(?<!\w){pattern}(?!\w)", translation)) == 1


def measure(
    workdir: Path, split: str = "test", beam: int | None = None, per_kind: int = 500
) -> dict[str, Any]:
    """Returns BLEU for each spelling of a split, and the share of each kind of item kept."""
    run: Any = adv_core.load_run(workdir)
    sources, references = map(list, zip(*run.dataset.read(split), strict=True))

    def bleu(translations: list[str], lowercase: bool = False) -> float:
        return round(
            sacrebleu.corpus_bleu(translations, [references], lowercase=lowercase).score, 2
        )

    stages = {
        "first_try": functools.partial(run.translate_segments, beam=beam, stand_ins=False),
        "second_try": functools.partial(run.translate_segments, beam=beam),
        "translate": functools.partial(run.translate, beam=beam),
    }
    ordinary = {stage: translate(sources) for stage, translate in stages.items()}
    capitals = run.translate_segments([text.upper() for text in sources], beam)
    unstopped = run.translate_segments([text.removesuffix(".") for text in sources], beam)
    stops = ["." * text.endswith(".") for text in sources]
    restored = [text.removesuffix(".") + stop for text, stop in zip(unstopped, stops, strict=True)]
    results: dict[str, Any] = {
        "bleu": {stage: bleu(found) for stage, found in ordinary.items()},
        "uncased_bleu": bleu(ordinary["second_try"], lowercase=True),
        "uncased_bleu_of_capitals": bleu(capitals, lowercase=True),
        "bleu_without_full_stop": bleu(restored),  # it is put back before scoring
    }
    chance, lost = random.Random(0), []
    for kind, listed in ITEMS.items():
        items = chance.choices(listed.split(), k=per_kind)
        texts = [with_item(chance.choice(sources), item, chance) for item in items]
        found = {stage: translate(texts) for stage, translate in stages.items()}
        results[f"{kind}_kept"] = {
            stage: round(sum(map(is_kept, items, found[stage])) / per_kind, 3) for stage in stages
        }
        cases = zip(items, texts, found["translate"], strict=True)
        failures = [(item, text, last) for item, text, last in cases if not is_kept(item, last)]
        lost += failures[:8]
    return results | {"some_lost": lost}


def main() -> None:
    """Prints a run's figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--beam", type=int)
    parser.add_argument("--per_kind", type=int, default=500)
    flags = parser.parse_args()
    results = measure(flags.workdir, flags.split, flags.beam, flags.per_kind)
    print(json.dumps(results, ensure_ascii=False))


if __name__ == "__main__":
    main()
