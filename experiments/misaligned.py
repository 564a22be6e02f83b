"""How many misaligned pairs a translator's `score` finds, when a fifth of Multi30k is shuffled.

    python -m experiments.misaligned --write=runs/texts/shuffled
    python -m experiments.run shipping brief
    python -m experiments.misaligned --workdir=runs/shipping/brief-0

The translator trains on the shuffled pairs that it then scores. The first 2,000 set the threshold,
as if a user had read them, and the figures are for the rest.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import adv_core
from adv_core.data.text import SPLITS
from adv_lm.nmt.data.sources import load_pairs

_READ = 2000


def multi30k(split: str) -> np.ndarray:
    """[N, 2] a split's English and German."""
    data = adv_core.load_config("multi30k_tiny").data
    data.name = "multi30k_raw"
    return np.array(list(load_pairs(data, None).read(split)), object)


def shuffled(pairs: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pairs after a share of them have passed their targets on, and which those are."""
    chosen = np.random.default_rng(0).permutation(len(pairs))[: round(share * len(pairs))]
    pairs = pairs.copy()
    pairs[chosen, 1] = pairs[np.roll(chosen, 1), 1]
    return pairs, np.isin(np.arange(len(pairs)), chosen)


def detection(scores: np.ndarray, is_wrong: np.ndarray) -> dict[str, float]:
    """Recall and precision, under the threshold that flags as many read pairs as are wrong."""
    threshold = np.quantile(scores[:_READ], is_wrong[:_READ].mean())
    is_flagged, is_wrong = scores[_READ:] < threshold, is_wrong[_READ:]
    recall, precision = is_flagged[is_wrong].mean(), is_wrong[is_flagged].mean()
    return {"threshold": threshold, "recall": recall, "precision": precision}


def main() -> None:
    """Writes the corpus to train on, or prints recall and precision for each score."""
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--write", type=Path, help="a folder for the corpus")
    action.add_argument("--workdir", help="the translator that scores")
    parser.add_argument("--share", type=float, default=0.2, help="of the pairs that are wrong")
    parser.add_argument("--copied", action="store_true", help="their targets copy their sources")
    options = parser.parse_args()
    pairs, is_wrong = shuffled(multi30k("train"), options.share)
    if options.copied:
        pairs[is_wrong, 1] = pairs[is_wrong, 0]
    if options.write:
        options.write.mkdir(parents=True, exist_ok=True)
        for split in SPLITS:
            own = pairs if split == "train" else multi30k(split)
            for language, texts in zip(("en", "de"), own.T, strict=True):
                lines = "".join(f"{text}\n" for text in texts)
                (options.write / f"{split}.{language}").write_text(lines, "utf-8")
        return
    scored = adv_core.load_run(options.workdir).score(pairs.tolist())
    for name in ("source_share", "mean_log_prob"):
        scores = np.array([line[name] for line in scored])
        print(json.dumps({"score": name, **detection(scores, is_wrong)}))


if __name__ == "__main__":
    main()
