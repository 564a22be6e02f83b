"""Samples of E2E and Banking77, on which SmolLM2 trains and answers in a few minutes.

    python -m experiments.few_answers

It reads `runs/texts/e2e` and `runs/texts/banking77`, each with a `train.csv` and a `test.csv`, and
writes `few_e2e` and `few_banking77` beside them. No validation prompt is in the training sample.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

from adv_core import load_config
from adv_core.data.columns import Columns
from adv_core.data.records import read_records

_TEXTS = Path("runs", "texts")
_ANSWERS = {"train": 2, "valid": 4, "test": 4}  # the most that a prompt keeps

Example = tuple[str, list[str]]  # a prompt and its answers


class Sample(NamedTuple):
    """A corpus's columns, and how many prompts to train on and to hold out in each split."""

    prompt_column: str
    response_column: str
    trained: int
    held_out: int


SAMPLES = {"e2e": Sample("mr", "ref", 200, 150), "banking77": Sample("text", "category", 1000, 500)}


def shuffled_examples(path: Path, sample: Sample) -> list[Example]:
    """A table's distinct prompts with their answers, both in a random but fixed order."""
    columns = Columns([(sample.prompt_column, sample.response_column)])
    rows = [record.values for record in read_records(path, columns, load_config("llama").data)]
    answers: dict[str, list[str]] = {}
    for prompt, answer in random.Random(0).sample(rows, len(rows)):
        answers.setdefault(prompt, []).append(answer)
    return random.Random(1).sample(list(answers.items()), len(answers))


def main() -> None:
    """Writes each sample's splits as JSON Lines."""
    for name, sample in SAMPLES.items():
        known = shuffled_examples(_TEXTS / name / "train.csv", sample)
        splits = {
            "train": known[: sample.trained],
            "valid": known[-sample.held_out :],
            "test": shuffled_examples(_TEXTS / name / "test.csv", sample)[: sample.held_out],
        }
        folder = _TEXTS / f"few_{name}"
        folder.mkdir(exist_ok=True)
        for split, examples in splits.items():
            lines = [
                json.dumps({"prompt": prompt, "response": answer}) + "\n"
                for prompt, answers in examples
                for answer in answers[: _ANSWERS[split]]
            ]
            (folder / f"{split}.jsonl").write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main()
