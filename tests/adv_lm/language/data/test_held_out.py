import collections
import json

import numpy as np
import pytest

from adv_core import load_config
from adv_lm.language.data.sources import TextLoader, input_stream, load_text

pytestmark = pytest.mark.parametrize("tokenizer", ["words", "subwords"])

RECORDS = [f"The same heading\nQ: What is in box {n} ?\nA: It holds {n % 7} ." for n in range(200)]
BOOK = [line for n in range(900) for line in (f"line {n} of the story", "and the rain fell on")]


@pytest.fixture
def save(tmp_path, tokenizer):
    """Saves texts in one of the forms that records come in, and returns the `data` keys."""

    def save(texts, form="jsonl", **keys):
        path = tmp_path / f"corpus.{form}"
        if form == "folder":
            path.mkdir()
            for number, text in enumerate(texts):
                (path / f"{number:03}.py").write_text(f"{text}\n", "utf-8")
        elif form == "jsonl":
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        else:
            path.write_text("\n<|endoftext|>\n".join(texts) + "\n", "utf-8")
        data = load_config("lm").data
        data.update(path=str(path), tokenizer=tokenizer, **keys)
        return data

    return save


def examples(data):
    return {
        split: [example["text"] for example in TextLoader(data).examples(None, split)]
        for split in ("train", "valid", "test")
    }


def test_records_stay_whole_and_fall_alike_in_every_form(save):
    found, *others = (examples(save(RECORDS, form)) for form in ("jsonl", "folder", "txt"))
    assert sorted(record for own in found.values() for record in own) == sorted(RECORDS)
    assert [len(own) for own in found.values()] == [180, 10, 10]
    assert others == [found, found]


def test_every_record_ends_with_the_end_token_and_the_first_is_read_after_it(save):
    text = load_text(data := save(RECORDS), None)
    tokenizer = text.fit_tokenizer(data).for_corpus(text.has_records)
    stream, records = text.stream("valid", tokenizer), list(text.examples("valid"))
    ends = np.flatnonzero(stream[:] == tokenizer.end_id)
    assert (len(ends), ends[-1], stream.start_id) == (10, len(stream) - 1, tokenizer.end_id)
    last = np.split(stream[:], ends + 1)[-2][:-1]
    assert tokenizer.decode(last).endswith(" .\n" if data.tokenizer == "words" else " .")
    np.testing.assert_array_equal(input_stream(records, data, tokenizer)[:], stream[:])
    np.testing.assert_array_equal(np.concatenate(tokenizer.encode(records)), stream[:])
    later = tokenizer.for_corpus(has_records=False)
    assert later.end_id == tokenizer.end_id or tokenizer.end_id in later.banned


def test_the_end_token_is_within_the_vocabulary_that_was_asked_for(save, tokenizer):
    size = {"words": 20, "subwords": 270}[tokenizer]
    text = load_text(data := save(RECORDS, max_vocabulary=size), None)
    vocabulary = text.fit_tokenizer(data).for_corpus(True)
    assert (len(vocabulary), vocabulary[vocabulary.end_id]) == (size, "<|endoftext|>")


def test_copies_of_a_record_stay_on_one_side_and_blank_ones_are_left_out(save):
    found = examples(save([*RECORDS, "", " \n", *map(str.upper, RECORDS)]))
    assert [len(own) for own in found.values()] == [360, 20, 20]
    assert [len(set(map(str.lower, own))) for own in found.values()] == [180, 10, 10]


def test_beside_records_of_one_line_a_plain_text_is_its_lines(save, tmp_path):
    (given := tmp_path / "given").mkdir()
    data = save(BOOK[:200:2])
    (tmp_path / "corpus.jsonl").rename(given / "train.jsonl")
    (given / "valid.txt").write_text("a story\n\nof the line\n")
    data.path = str(given)
    text = load_text(data, None)
    assert list(text.examples("valid")) == ["a story", "of the line"]
    tokenizer = text.fit_tokenizer(data).for_corpus(text.has_records, text.are_lines)
    tokenizer.save(tmp_path)
    stream = input_stream(["a story\n\nof the line"], data, type(tokenizer).load(tmp_path))
    np.testing.assert_array_equal(stream[:], text.stream("valid", tokenizer)[:])


def test_the_tail_is_the_last_records(save):
    found = examples(save(RECORDS, hold_out="tail"))
    assert list(found.values()) == [RECORDS[:180], RECORDS[180:190], RECORDS[190:]]


def test_a_handful_of_short_records_stay_whole(save):
    assert sorted(map(len, examples(save(RECORDS[:4])).values())) == [1, 1, 2]


@pytest.mark.parametrize("lines", [300, len(BOOK)])
def test_one_long_record_among_many_stays_whole_in_training(lines, save):
    long = "\n".join(BOOK[:lines])
    assert long in examples(save([*RECORDS, long]))["train"]


@pytest.mark.parametrize(("form", "count"), [("txt", 1), ("jsonl", 1), ("folder", 3), ("txt", 4)])
def test_a_few_long_texts_are_cut_only_at_the_blocks_and_get_no_end_token(form, count, save):
    data = save(["\n".join(part) for part in np.array_split(BOOK, count)], form)
    text, whole = load_text(data, None), "\n".join(BOOK) + "\n"
    assert not text.has_records
    assert text.fit_tokenizer(data).for_corpus(text.has_records).end_id is None
    stretches = [text.decode(one) for store in text.splits.values() for one in store]
    assert len(text.splits["train"]) <= 101
    assert all(stretch in whole for stretch in stretches)
    lines = collections.Counter(line for own in examples(data).values() for line in own)
    assert lines == collections.Counter(BOOK)


def test_a_book_is_not_judged_on_its_licence_unless_the_tail_is_chosen(save):
    licence = [f"clause {n} of the licence" for n in range(220)]
    blocks = examples(save(["\n".join(BOOK + licence)], "txt"))
    tail = examples(save(["\n".join(BOOK + licence)], "txt", hold_out="tail"))
    for split in ("valid", "test"):
        assert len(blocks[split]) == pytest.approx(101, abs=3)
        assert sum(line in licence for line in blocks[split]) <= 13
        assert set(tail[split][1:-1]) <= set(licence)


def test_under_the_unit_of_older_runs_copies_of_a_line_stay_on_one_side(save):
    lines = [f"entry {n} was saved more than once, as the others were" for n in range(400)]
    copies = [*lines, *(line.upper() for line in reversed(lines))]
    found = examples(save([f"NURSE:\n{copy}" for copy in copies], unit="line")).values()
    assert sum(len({line.lower() for line in own} - {"nurse:"}) for own in found) == 400
    assert all("NURSE:" in own for own in found)


@pytest.mark.parametrize("lines", [[" ".join(map(str, range(20_000)))], ["a b c d e f g"] * 2500])
def test_one_long_line_or_one_repeated_line_is_split_too(lines, save):
    text = load_text(save(lines), None)
    assert bool(text.notes) == (len(lines) > 1)
    sizes = np.array([len(store.values) for store in text.splits.values()])
    assert sizes / sizes.sum() == pytest.approx([0.9, 0.05, 0.05], rel=0.03)


def test_given_splits_are_kept_and_their_overlap_is_told(tmp_path, save):
    (tmp_path / "given").mkdir()
    for split, records in {"train": RECORDS[:100], "test": [RECORDS[0], RECORDS[150]]}.items():
        data = save(records)
        (tmp_path / "corpus.jsonl").rename(tmp_path / "given" / f"{split}.jsonl")
    data.path = str(tmp_path / "given")
    data.hold_out = "tail"
    assert examples(data)["test"] == [RECORDS[0], RECORDS[150]]
    assert load_text(data, None).notes[0].startswith("Overlap: 1 of the 2 test records")
