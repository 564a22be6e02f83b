import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from adv_lm.data.store import Store

SEQUENCES = st.lists(st.lists(st.integers(0, 2**16 - 1), max_size=5), max_size=5)


@given(SEQUENCES)
def test_a_store_gives_back_what_was_written_in_pieces_or_at_once(sequences):
    with tempfile.TemporaryDirectory() as folder:
        written = Store.write(Path(folder), np.uint16, ([one[:2], one[2:]] for one in sequences))
        assert written.values.dtype == np.uint16
        for store in (written, Store.of(sequences)):
            assert [one.tolist() for one in store] == sequences
            assert [store[index].tolist() for index in range(len(store))] == sequences


def test_a_store_of_bytes_is_mapped_and_not_read(tmp_path):
    store = Store.write(tmp_path, np.uint8, [["é\n".encode()]])
    assert isinstance(store.values.base, np.memmap)
    assert store[0].tobytes().decode() == "é\n"
