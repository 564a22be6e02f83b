import platform
import resource

import numpy as np
import pytest

from adv_core.devices import backend, heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not backend.is_cpu(), reason="no effect")
def test_a_large_block_is_reused_while_training_and_returned_after():
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.ones(64 << 20, np.uint8)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    with heap.keeping_freed_memory():
        faults()
        reused = faults()
    assert reused < 16 <= faults()  # which allows for huge pages
