"""The held-out draws, against the formulas that stored runs were split by."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adv_core import UserError
from adv_core.data.splits import (
    Share,
    hold_out_sample,
)
from adv_docgan.config import default_config
from adv_docgan.data.collection import Collection, Document
from adv_lm.language.data.held_out import hold_out_blocks, hold_out_tail

MISSING = st.sampled_from([["valid"], ["test"], ["valid", "test"]])


def test_a_given_split_is_kept_and_the_other_is_cut_from_the_tail():
    splits = hold_out_tail({"train": np.arange(59), "test": np.array([-1])}, Share(0.05))
    assert [splits[name].tolist() for name in ("valid", "test")] == [[57, 58], [-1]]
    assert splits["train"].tolist() == list(range(57))


@given(total=st.integers(3, 50_000), missing=MISSING)
def test_a_sample_is_the_stored_runs_draw(total, missing):
    masks = hold_out_sample(
        np.arange(total), np.full(total, True), missing, Share(0.05, limit=1000)
    )
    size = min(1000, max(1, int(total * 0.05)))
    drawn = np.random.default_rng(0).choice(total, (len(missing), size), replace=False)
    assert [np.flatnonzero(masks[name]).tolist() for name in missing] == np.sort(drawn).tolist()
    assert (sum(masks.values()) == 1).all()


def shuffled_rows(keys):
    documents = (Document(f"w{key}", "label") for key in keys)
    return Collection.from_documents(documents, "any").split_rows(default_config().data)


def test_each_shuffled_share_is_of_what_is_left():
    rows = shuffled_rows(range(101))
    order = np.random.default_rng(0).permutation(101)
    expected = [sorted(part) for part in np.split(order, [21, 29])]
    assert [rows[name].tolist() for name in ("test", "valid", "train")] == expected


def drawn_masks(draw, keys):
    missing, share = ["valid", "test"], Share(0.05)
    if draw == "sample":
        return hold_out_sample(keys, np.full(len(keys), True), missing, share)
    if draw == "blocks":
        return hold_out_blocks(np.full(len(keys), 9), keys, missing, share)
    rows = shuffled_rows(keys)
    return {split: np.isin(np.arange(len(keys)), own) for split, own in rows.items()}


@pytest.mark.parametrize("draw", ["sample", "shuffled", "blocks"])
@given(distinct=st.integers(20, 400), copies=st.integers(0, 2000), seed=st.integers(0, 99))
def test_copies_stay_on_one_side_and_no_split_is_empty(draw, distinct, copies, seed):
    random = np.random.default_rng(seed)
    keys = random.permutation([*range(distinct), *random.zipf(1.5, copies) % distinct])
    masks = drawn_masks(draw, keys)
    assert (sum(masks.values()) == 1).all()
    assert sum(len(set(keys[mask])) for mask in masks.values()) == distinct
    assert all(mask.any() for mask in masks.values())


@pytest.mark.parametrize("draw", ["sample", "shuffled"])
def test_an_example_with_very_many_copies_swamps_no_held_out_split(draw):
    for heavy in range(40):
        masks = drawn_masks(draw, np.array([*range(40), *[heavy] * 500]))
        assert masks["train"][heavy]


@pytest.mark.parametrize("draw", ["sample", "shuffled"])
def test_too_few_different_examples_are_refused(draw):
    with pytest.raises(UserError, match="too few different examples"):
        drawn_masks(draw, np.array([7, 8] * 50))


@given(lines=st.integers(2000, 30_000), seed=st.integers(0, 99))
def test_blocks_hold_their_share_and_come_from_every_tenth_of_the_stream(lines, seed):
    lengths = np.random.default_rng(seed).geometric(0.1, lines)
    masks = hold_out_blocks(lengths, np.arange(lines), ["valid", "test"], Share(0.05))
    for mask in (masks["valid"], masks["test"]):
        assert lengths[mask].sum() / lengths.sum() == pytest.approx(0.05, abs=0.005)
        assert all(tenth.any() for tenth in np.array_split(mask, 10))
        assert np.count_nonzero(np.diff(mask)) <= 100  # so at most 50 blocks
