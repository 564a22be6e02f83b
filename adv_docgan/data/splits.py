"""Which documents train, validate and test."""

from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from adv_core.data.splits import Share, eligible_keys
from adv_core.data.text import SPLITS
from adv_docgan.data.collection import Collection

_TEST, _VALID = Share(0.2, limit=5000, round_up=True), Share(0.1, limit=1000, round_up=True)


def split_rows(collection: Collection, data: ConfigDict) -> dict[str, np.ndarray]:
    """Each split's rows, in order. Without labels to test with, no test split is held out."""
    shares = {"test": _TEST, "valid": _VALID} if any(collection.labels) else {"valid": _VALID}
    keys = collection.copy_keys() if data.hold_out == "distinct" else np.arange(len(collection))
    rows = hold_out_shuffled(collection.splits, keys, shares)
    return {split: np.sort(chosen[: data.max_documents]) for split, chosen in rows.items()}


def hold_out_shuffled(
    given: Sequence[str], keys: np.ndarray, shares: Mapping[str, Share]
) -> dict[str, np.ndarray]:
    """Shuffles all examples, and deals out the missing splits. Returns each split's rows, shuffled.

    Args:
      given: each example's split in its source, or "" for training.
      keys: [N] equal for copies.
      shares: for the splits to hold out if missing. Each is a share of what those before it left.
    """
    order = np.random.default_rng(0).permutation(len(given))
    names = np.array([name or "train" for name in given])[order]
    rows = {split: order[names == split] for split in SPLITS}
    for split, share in shares.items():
        if len(train := rows["train"]) and not len(rows[split]):
            candidates, size = eligible_keys(keys[train], share, 1)
            is_drawn = np.isin(keys[train], candidates[:size])
            rows[split], rows["train"] = train[is_drawn], train[~is_drawn]
    return rows
