"""The reader's limits, and that its memory does not grow with a file."""

import tracemalloc

import pytest

from adv_core import UserError
from adv_core.data import records, text
from adv_core.data.columns import Columns
from adv_core.data.records import read_records
from tests.adv_core.data.formats import encoded, reading, write


def count(path):
    return sum(1 for _ in read_records(path, Columns([("text",)]), reading()))


@pytest.mark.parametrize("compression", [".gz", ".bz2", ".xz", ".zst"])
def test_a_bomb_is_refused_before_its_first_line(compression, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_FREE_BYTES", 2**20)
    lines = text.read_lines(write(tmp_path / f"a.txt{compression}", b"\n" * 2**22))
    with pytest.raises(UserError, match=r"over 200 times its size.*Unpack"):
        next(lines)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet.gz"])
def test_what_is_held_whole_is_refused_by_its_unpacked_size(name, tmp_path, monkeypatch):
    path = write(tmp_path / name, encoded(f".{name.split('.')[1]}", ["text"], [["a" * 2000]]))
    monkeypatch.setattr(records, "_MAX_HELD_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to over 1,000 bytes"):
        count(path)


def test_an_array_past_the_limit_is_refused_and_json_lines_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 100)
    rows = [["a"]] * 50
    with pytest.raises(UserError, match=r"over 100 characters.*JSON Lines"):
        count(write(tmp_path / "a.json", encoded(".json", ["text"], rows)))
    assert count(write(tmp_path / "a.json", encoded(".jsonl", ["text"], rows))) == 50


@pytest.mark.slow
def test_a_field_of_120_megabytes_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", b"text\n" + b"word " * 24_000_000)
    with pytest.raises(UserError, match=r"line 2: .*limit \(100000000"):
        count(path)
    path.unlink()


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_memory_does_not_grow_with_the_rows(suffix, tmp_path):
    peaks = []
    for size in (500, 5000):
        rows = [(f'a "b" {number}' * 9, number) for number in range(size)]
        path = write(tmp_path / f"a{suffix}", encoded(suffix, ["text", "id"], rows))
        tracemalloc.start()
        assert count(path) == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
