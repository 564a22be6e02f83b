"""How well `duplicates` finds edited copies that are planted among 20 Newsgroups' posts.

    python -m experiments.duplicates train 0.6 0.7 0.75 0.8
    python -m experiments.duplicates test 0.75

The posts are their subjects and bodies. One in ten gets a copy, with up to a tenth of its words
deleted, replaced, misspelt or followed by another. A copy is found if it is in its post's group.
Precision is over all pairs that share a group. A pair is right if it was planted, or if `difflib`
matches 80% of the two posts' words in order, as for a repost. Any other pair is wrong, such as a
post and a reply that quotes it and adds more than that.
"""

import difflib
import itertools
import json
import random
import re
import sys
from collections import Counter

from adv_core.data.corpora import locate
from adv_docgan.data import corpora
from adv_docgan.duplicates import near_copies

_PLANTED_SHARE, _MAX_EDITED_SHARE, _REPOST_RATIO = 0.1, 0.1, 0.8


def edited(text: str, other_words: list[str], chooser: random.Random) -> str:
    """Returns a text with at least one of its words edited."""
    words = text.split()
    count = max(1, round(chooser.uniform(0, _MAX_EDITED_SHARE) * len(words)))
    for index in chooser.sample(range(len(words)), count):
        word, other = words[index], chooser.choice(other_words)
        letter = chooser.randrange(len(word))
        misspelt = word[:letter] + chooser.choice("etaoin") + word[letter + 1 :]
        words[index] = chooser.choice(["", other, misspelt, f"{word} {other}"])
    return " ".join(words)


def is_repost(first: str, second: str) -> bool:
    """Whether two posts are near-copies, by a test that has nothing in common with ours."""
    own, other = (re.findall(r"\w+", text.lower()) for text in (first, second))
    return difflib.SequenceMatcher(None, own, other).ratio() >= _REPOST_RATIO


def scores(posts: list[str], threshold: float, seed: int) -> dict[str, float]:
    """Returns recall and precision, and how many pairs of each kind were listed."""
    chooser = random.Random(seed)
    planted = chooser.sample(range(len(posts)), round(_PLANTED_SHARE * len(posts)))
    other_words = " ".join(chooser.sample(posts, 100)).split()
    copies = [edited(posts[row], other_words, chooser) for row in planted]
    originals = [*range(len(posts)), *planted]
    pairs = Counter[str]()
    for group in near_copies(posts + copies, threshold):
        for first, second in itertools.combinations([originals[row] for row in group], 2):
            if first == second:
                pairs["planted"] += 1
            else:
                pairs["reposts" if is_repost(posts[first], posts[second]) else "wrong"] += 1
    recall, precision = pairs["planted"] / len(planted), 1 - pairs["wrong"] / pairs.total()
    return {"recall": round(recall, 4), "precision": round(precision, 4), **pairs}


def main(split: str, *thresholds: str) -> None:
    """Prints a line for each threshold and seed. The training posts have one seed of their own."""
    posts = corpora.read_posts(locate(corpora.NEWS20, None))
    texts = [corpora.without_header(post.text) for post in posts if post.split == split]
    seeds = [3] if split == "train" else [0, 1, 2]
    for threshold, seed in itertools.product(map(float, thresholds), seeds):
        result = scores(texts, threshold, seed)
        print(json.dumps({"threshold": threshold, "seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
