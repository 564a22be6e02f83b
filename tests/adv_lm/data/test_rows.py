import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from adv_core import load_config
from adv_lm.data.rows import Examples, Packed, TrainingBatches, indices, pack
from adv_lm.data.store import Store
from adv_lm.nmt.task import Translation


def sentences_in(rows):
    for tokens, sentences, positions, weights in zip(*rows, strict=True):
        assert weights.tolist() == (sentences > 0).tolist()
        for number in range(1, sentences.max() + 1):
            assert positions[sentences == number].tolist() == list(range(sum(sentences == number)))
            yield tokens[sentences == number].tolist()


def test_many_examples_are_packed_once_into_the_same_rows(monkeypatch, empty_cache):
    def check(lengths, is_chosen, row_length, seed):
        examples = Examples(source=Store(np.zeros(lengths.sum()), np.cumsum(lengths)))
        packed = Packed(examples, indices(is_chosen), row_length, seed=seed)
        order = np.random.default_rng(seed).permutation(np.flatnonzero(is_chosen))
        rows = pack(lengths[order, None], row_length)
        found = [packed.examples_in(np.array([row])).tolist() for row in range(len(packed))]
        assert found == [order[rows == row].tolist() for row in range(rows.max() + 1)]

    monkeypatch.setattr("adv_lm.data.rows._PACKED_AT_ONCE", 512)
    lengths, is_chosen = np.random.default_rng(0).integers(1, 20, 600), np.arange(600) > 9
    check(lengths, is_chosen, 24, seed=0)
    check(lengths, is_chosen, 24, seed=1)
    check(lengths, is_chosen, 25, seed=0)
    check(lengths, is_chosen[::-1], 24, seed=0)
    check(lengths[::-1], is_chosen, 24, seed=0)
    monkeypatch.setattr("adv_lm.data.rows.pack", None)
    check(lengths, is_chosen, 24, seed=0)


def test_a_length_beyond_16_bits_is_kept():
    store = Store(np.zeros(40_001), np.array([1, 40_001]))
    assert Examples(source=store).lengths.tolist() == [[1], [40_000]]


@given(count=st.integers(1, 1200), length=st.integers(1, 20), rows=st.integers(1, 30))
def test_every_chosen_pair_comes_whole_and_exactly_once_an_epoch_in_one_shape(count, length, rows):
    random = np.random.default_rng(count)
    sources, targets = (
        [[sign * pair] * size for pair, size in enumerate(random.integers(length, size=count) + 1)]
        for sign in (1, -1)
    )
    chosen = np.arange(0, count, 2 - count % 2)
    batches = TrainingBatches(
        Examples(source=Store.of(sources), target=Store.of(targets)),
        chosen,
        length,
        rows * length,
        seed=0,
    )
    steps = batches.steps_per_epoch
    epoch = [batches.batch_at(step).rows for step in range(3 * steps, 4 * steps)]
    found = [
        pair
        for batch in epoch
        for pair in zip(sentences_in(batch["source"]), sentences_in(batch["target"]), strict=True)
    ]
    assert sorted(found) == [(sources[pair], targets[pair]) for pair in chosen]
    (shape,) = {side.tokens.shape for batch in epoch for side in batch.values()}
    assert shape[0] <= rows
    is_padding = [side.segments == 0 for batch in epoch for side in batch.values()]
    assert abs(np.mean(is_padding) - batches.padding) < 1e-9


def test_packing_fills_rows_that_can_be_filled():
    lengths = np.tile([[5, 2], [3, 6], [8, 8], [8, 8]], (300, 1))
    assert pack(lengths, 8).max() + 1 == 900


def test_the_order_changes_with_the_seed_and_the_epoch():
    encoded = Examples(source=Store.of([[n] for n in range(99)]))

    def first(seed, epoch):
        batches = TrainingBatches(encoded, np.arange(99), 2, 10, seed)
        return batches.batch_at(epoch * batches.steps_per_epoch).rows["source"].tokens.tolist()

    assert first(0, 0) == first(0, 0) != first(1, 0)
    assert first(0, 0) != first(0, 1)


def test_multi30k_has_its_counts_and_under_15_percent_padding(real_data):
    task = Translation(load_config("multi30k_tiny:full"), real_data, None)
    assert task.summary.startswith("29,000 training, 1,014 validation and 1,000 test pairs; 10,000")
    assert task.batches.padding < 0.15
