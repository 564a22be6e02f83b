import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from adv_core import load_config
from adv_lm.data.rows import Examples, Packed, TrainingBatches, pack
from adv_lm.data.store import Store
from adv_lm.nmt.task import Translation


def sentences_in(rows):
    for tokens, sentences, positions, weights in zip(*rows, strict=True):
        assert weights.tolist() == (sentences > 0).tolist()
        for number in range(1, sentences.max() + 1):
            assert positions[sentences == number].tolist() == list(range(sum(sentences == number)))
            yield tokens[sentences == number].tolist()


def test_packing_a_part_at_a_time_changes_no_row(monkeypatch):
    monkeypatch.setattr("adv_lm.data.rows._PACKED_AT_ONCE", 512)
    lengths = np.random.default_rng(0).integers(1, 20, 1100)
    examples = Examples(source=Store(np.zeros(lengths.sum()), np.cumsum(lengths)))
    packed, rows = Packed(examples, np.arange(1100), 24), pack(lengths[:, None], 24)
    assert len(packed) == rows.max() + 1
    assert np.array_equal(packed.examples_in(np.arange(len(packed))), rows.argsort(kind="stable"))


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
