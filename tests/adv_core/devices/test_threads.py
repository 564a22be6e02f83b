import itertools
import threading

import pytest

from adv_core.devices import threads


@pytest.fixture(autouse=True)
def two_lanes(monkeypatch):
    monkeypatch.setattr(threads, "lanes", lambda: 2)


def test_results_keep_their_order_when_a_later_item_ends_first():
    second_has_ended = threading.Event()

    def work(item):
        if item == 0:
            assert second_has_ended.wait(60)
        second_has_ended.set()
        return -item

    assert list(threads.side_by_side(work, range(30))) == [-item for item in range(30)]


def test_endless_items_are_read_only_a_little_ahead():
    items = itertools.count()
    assert list(itertools.islice(threads.side_by_side(str, items), 2)) == ["0", "1"]
    assert next(items) < 20


def test_an_error_reaches_the_reader():
    with pytest.raises(ZeroDivisionError):
        list(threads.side_by_side(lambda x: 1 / x, [2, 1, 0, 1]))


def test_a_scan_passes_its_state_on():
    assert list(threads.scan(lambda total, x: (total + x,) * 2, 0, [1, 2, 3])) == [1, 3, 6]
    assert list(threads.scan(lambda empty, x: (2 * x, empty), (), [1, 2, 3])) == [2, 4, 6]
