"""Which documents train, validate and test."""

from collections.abc import Sequence

import numpy as np

from adv_core.text_files import SPLITS

_MOST_TEST, _MOST_VALID = 5000, 1000


def split_rows(
    given: Sequence[str], labelled: bool, max_documents: int | None = None
) -> dict[str, np.ndarray]:
    """Each split's rows, in order. They never depend on the run's seed.

    Where the source has no test split, a fifth of labelled documents go to it (at most 5,000).
    Where it has no validation split, a tenth of the rest do (at most 1,000).

    Args:
      given: each document's split in its source, or "" for training.
      labelled: whether there are labels to test with.
      max_documents: keeps only so many of each split, at random.
    """
    order = np.random.default_rng(0).permutation(len(given))
    names = np.array([name or "train" for name in given])[order]
    rows = {split: order[names == split] for split in SPLITS}
    for split, share, most in (("test", 0.2 * labelled, _MOST_TEST), ("valid", 0.1, _MOST_VALID)):
        if not len(rows[split]):
            size = min(most, int(np.ceil(share * len(rows["train"]))))
            rows[split], rows["train"] = np.split(rows["train"], [size])
    return {split: np.sort(chosen[:max_documents]) for split, chosen in rows.items()}
