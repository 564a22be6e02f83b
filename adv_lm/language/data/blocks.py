"""Taking held-out stretches from a stream. Stored runs resume on these, so they must not change."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from adv_core.data.splits import Share

_MAX_BLOCKS = 50  # in each held-out split of a stream
_MIN_BLOCK_LENGTH = 20  # tokens


def hold_out_blocks(
    lengths: np.ndarray, keys: np.ndarray, missing: Sequence[str], share: Share
) -> dict[str, np.ndarray]:
    """Takes the missing splits from a stream, as blocks of consecutive lines at even distances.

    Blocks are laid over the first copy of each line, and its other copies follow it.

    Args:
      lengths: [N] each line's tokens. None may be more than the share of them all.
      keys: [N] equal for copies.
      missing: the splits to take.
      share: of the tokens, for each of them.

    Returns:
      [N] masks, for the missing splits and for train.

    >>> masks = hold_out_blocks(np.full(20, 20), np.arange(20), ["valid", "test"], Share(0.1))
    >>> np.flatnonzero(masks["valid"]).tolist(), np.flatnonzero(masks["test"]).tolist()
    ([2, 12], [7, 17])
    """
    _, firsts, copies = np.unique(keys, return_index=True, return_counts=True)
    # A line whose copies are more than a whole split should hold would swamp it.
    firsts = np.sort(firsts[copies * lengths[firsts] <= share.of(int(lengths.sum()))])
    starts = np.concatenate([[0], np.cumsum(lengths[firsts], dtype=np.int64)])
    size = share.of(int(starts[-1]))
    blocks = int(np.clip(size // _MIN_BLOCK_LENGTH, 1, _MAX_BLOCKS))
    owners, taken, end = np.full(len(firsts), -1), [0] * len(missing), 0
    for turn in range(blocks * len(missing)):
        block, owner = divmod(turn, len(missing))
        middle = starts[-1] * (turn + 0.5) / (blocks * len(missing))
        start = max(end, int(np.searchsorted(starts[:-1], middle - size / blocks / 2)))
        # A block that ran over, to finish a line, makes the later ones shorter.
        wanted = max(0, size * (block + 1) / blocks - taken[owner])
        end = min(len(firsts), int(np.searchsorted(starts, starts[start] + wanted)))
        owners[start:end] = owner
        taken[owner] += starts[end] - starts[start]
    masks = {split: np.isin(keys, keys[firsts[owners == i]]) for i, split in enumerate(missing)}
    return masks | {"train": ~np.isin(keys, keys[firsts[owners >= 0]])}


def hold_out_tail(
    splits: Mapping[str, np.ndarray],
    share: Share,
    cut: Callable[[np.ndarray, Any], Any] = lambda _, position: position,
) -> dict[str, np.ndarray]:
    """Cuts each missing split off the end of a training stream, the test split last.

    `cut` moves a position in a stream to where the stream may be cut.

    >>> hold_out_tail({"train": np.arange(5)}, Share(0.2))
    {'train': array([0, 1, 2]), 'test': array([4]), 'valid': array([3])}
    """
    parts, size = dict(splits), share.of(len(splits["train"]))
    for split in ("test", "valid"):
        if split not in parts:
            train = parts["train"]
            start = cut(train, len(train) - size) if len(train) > size else 0
            parts["train"], parts[split] = train[:start], train[start:]
    return parts
