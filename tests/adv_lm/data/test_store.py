import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from adv_lm.data.store import Store, writing

SEQUENCES = st.lists(st.lists(st.integers(0, 2**16 - 1), max_size=5), max_size=5)


@given(SEQUENCES, SEQUENCES)
def test_a_store_gives_back_what_was_written_in_pieces_or_at_once(first, second):
    with tempfile.TemporaryDirectory() as folder:
        with writing(Path(folder), np.uint16) as writer:
            for sequence in first:
                writer.write(sequence[:2])
                writer.write(sequence[2:])
                writer.end()
            writer.extend(Store.of(second))
        store = Store.open(Path(folder))
        assert store.values.dtype == np.uint16
        assert [one.tolist() for one in store] == first + second
        assert [store[index].tolist() for index in range(len(store))] == first + second


def test_a_store_of_bytes_is_mapped_and_not_read(tmp_path):
    with writing(tmp_path, np.uint8) as writer:
        writer.write("é\n".encode())
        writer.end()
    store = Store.open(tmp_path)
    assert isinstance(store.values.base, np.memmap)
    assert store[0].tobytes().decode() == "é\n"
