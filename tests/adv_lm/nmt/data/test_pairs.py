from adv_core.storage import digest
from adv_lm.nmt.data.pairs import Pairs

PAIRS = [(f"Satz {number}", f"sentence {number}") for number in range(100)]


def test_no_held_out_source_is_a_training_source(tmp_path):
    again = [(f" {source.upper()} ", "another translation") for source, _ in PAIRS]
    pairs = Pairs.write(tmp_path, {"train": PAIRS + again}, "pairs", "distinct")
    sources = [{source.lower() for source, _ in pairs.read(split)} for split in pairs.counts]
    assert [len(own) for own in sources] == [90, 5, 5]
    assert (pairs.counts, pairs.notes) == ({"train": 180, "valid": 10, "test": 10}, [])


def test_a_pair_with_an_empty_side_is_never_drawn(tmp_path):
    untranslated = [(f"Titel {number}", " ") for number in range(300)]
    pairs = Pairs.write(tmp_path, {"train": untranslated + PAIRS}, "pairs", "distinct")
    assert {*pairs.read("valid"), *pairs.read("test")} <= set(PAIRS)
    assert pairs.counts == {"train": 390, "valid": 5, "test": 5}


def test_given_splits_are_kept_and_their_overlap_is_told(tmp_path):
    given = {"train": PAIRS[:80], "valid": PAIRS[80:90], "test": PAIRS[78:]}
    pairs = Pairs.write(tmp_path, given, "pairs", "distinct")
    assert {split: list(pairs.read(split)) for split in given} == given
    assert pairs.notes == [
        "Overlap: 2 of the 22 test source sentences (9.1%) are also in the training data."
    ]


def test_the_fingerprint_is_that_of_tab_separated_files_as_stored_runs_have_it(tmp_path):
    many = [(f"Größe {number}", f"size {number}") for number in range(2001)]
    given = {"train": many, "valid": [("", ""), ("雪", "")], "test": PAIRS[:1]}
    pairs = Pairs.write(tmp_path, given, "pairs", "distinct")
    for split, own in given.items():
        assert list(pairs.read(split)) == own
        (tmp_path / f"{split}.tsv").write_bytes("".join(f"{a}\t{b}\n" for a, b in own).encode())
    assert pairs.fingerprint == digest(tmp_path / f"{split}.tsv" for split in given)
