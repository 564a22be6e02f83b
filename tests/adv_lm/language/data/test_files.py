import pytest

from adv_core import UserError
from adv_lm.language.config import default_config
from adv_lm.language.data.reading import read_texts
from adv_lm.language.data.sources import find_files, read_input
from tests.adv_core.data.formats import TABLES, encoded, write


def data(**keys):
    section = default_config().data
    section.update(keys)
    return section


def read(path, **keys):
    return {
        split: [line for lines in read_texts(files, data(**keys)) for line in lines]
        for split, files in find_files(path, data(**keys).layout).items()
    }


def texts(path, **keys):
    return ["\n".join(lines) for lines in read_texts([path], data(**keys))]


@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_gives_its_text_and_none_of_its_syntax(suffix, tmp_path):
    rows = [(1, 'a, "b"'), (2, ""), (3, "c\nd\n")]
    path = write(tmp_path / f"a{suffix}", encoded(suffix, ["id", "text"], rows))
    assert read(path) == {"train": ['a, "b"', "", "c", "d"]}
    assert texts(path) == list(read_input(path, data())) == ['a, "b"', "", "c\nd"]


def test_fasttexts_labels_are_text_unless_they_are_stripped(tmp_path):
    path = write(tmp_path / "a.txt", "__label__x a b\n\n")
    assert read(path) == {"train": ["__label__x a b", ""]}
    assert list(read_input(path, data())) == ["__label__x a b", ""]
    assert read(path, strip_labels=True) == {"train": ["a b", ""]}


@pytest.mark.parametrize(
    "content",
    [
        "a\n\n  b\n{0}\nc\n{0}\n",
        "a\n\n  b{0}c",
        "{0}a\n\n  b {0} c{0}",
        "\n{0}\r\n\r\na\r\n\r\n  b\r\n\r\n{0}\r\n{0}\r\nc\r\n{0}\r\n\r\n",
    ],
)
def test_a_record_is_the_text_between_markers_however_they_are_set(content, tmp_path):
    assert texts(write(tmp_path / "a.txt", content.format("<|endoftext|>"))) == ["a\n\n  b", "c"]


def test_a_rows_markers_part_records_and_end_none_twice(tmp_path):
    rows = [("a\n<|endoftext|>\n",), ("<|endoftext|>b <|endoftext|>",), ("c<|endoftext|>d",)]
    path = write(tmp_path / "a.jsonl", encoded(".jsonl", ["text"], rows))
    assert texts(path) == ["a", "b", "c", "d"]


def test_a_file_without_markers_is_one_text_with_all_its_blank_lines(tmp_path):
    assert texts(write(tmp_path / "a.txt", "\n \na\n\n")) == ["\n \na\n"]


def test_each_cure_for_a_table_without_the_column_works(tmp_path):
    path = write(tmp_path / "a.tsv", "id\tstory\n1\ta b\n")
    with pytest.raises(UserError, match=r"'id', 'story'.*text_column.*number.*format=lines"):
        read(path)
    assert read(path, text_column="story") == {"train": ["a b"]}
    assert read(path, text_column="2") == {"train": ["story", "a b"]}
    assert read(path, format="lines") == {"train": ["id\tstory", "1\ta b"]}


@pytest.mark.parametrize(
    "expected",
    [
        {"train": ["train.txt"], "test": ["test.txt.xz"]},
        {"train": ["wiki.train.tokens"], "valid": ["wiki.valid.tokens"]},
        {"train": ["a.txt", "b/c.txt", "the test.txt"]},
        {"train": ["train-0-of-2.txt", "train-1-of-2.txt"]},
        {"train": ["train/a.txt", "train/b.txt"], "valid": ["dev/a.txt"], "test": ["test/a.txt"]},
        {"train": ["data/train.txt"], "valid": ["data/validation.txt"]},
        {"train": ["a/b/train/1.txt"], "test": ["a/b/test/2.txt"]},
        {"train": ["plain_text/train-0-of-1.txt"], "test": ["plain_text/test-0-of-1.txt"]},
    ],
)
def test_a_folder_may_have_some_of_the_splits_or_none(expected, tmp_path):
    for name in ["LICENSE", *(name for names in expected.values() for name in names)]:
        write(tmp_path / name, name)
    assert read(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("{}.txt", "extra.md"),
        ("data/{}.txt", "load.py"),
        ("{}/a.txt", "notes.txt"),
        ("{}/a.txt", "scripts/load.py"),
    ],
)
def test_a_file_beside_the_splits_is_reported(name, other, tmp_path, capsys):
    for file in (name.format("train"), name.format("test"), other):
        write(tmp_path / file, file)
    assert read(tmp_path) == {split: [name.format(split)] for split in ("train", "test")}
    assert other in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("en/{}.txt", "de/a.txt"),
        ("{}/a.txt", "more/a.txt"),
        ("train_data/{}.txt", ""),
        ("{}.txt", "1.txt 2.txt 3.txt 4.txt 5.txt 6.txt 7.txt"),
    ],
)
def test_splits_among_other_data_need_the_layout_or_other_names(name, others, tmp_path):
    for folder, words in {"a": ("train", "test"), "b": ("one", "two")}.items():
        names = [*map(name.format, words), *others.split()]
        for file in names:
            write(tmp_path / folder / file, file)
    with pytest.raises(UserError, match=r"names of splits.*data\.layout"):
        read(tmp_path / "a")
    assert len(read(tmp_path / "a", layout="flat")["train"]) == len(names)
    assert read(tmp_path / "b") == {"train": sorted(names)}


@pytest.mark.parametrize("name", ["dog training.md", "scripts/train.sh", "train times.txt"])
def test_one_file_named_like_a_split_does_not_displace_a_folder_of_records(name, tmp_path):
    names = sorted([name, "a.txt", "b.txt", "c.txt"])
    for file in names:
        write(tmp_path / file, file)
    assert read(tmp_path) == {"train": names}


def test_the_layout_key_reads_only_the_splits_and_tables_beside_them_need_none(tmp_path, capsys):
    for name in ("train", "test", "extra"):
        write(tmp_path / "texts" / f"{name}.txt", name)
        write(tmp_path / "tables" / f"{name}.csv", f"text\n{name}\n")
    expected = {"train": ["train"], "test": ["test"]}
    assert read(tmp_path / "texts", layout="splits") == read(tmp_path / "tables") == expected
    assert "extra.txt" in capsys.readouterr().err


def test_a_numbered_column_is_taken_from_text_with_tabs(tmp_path):
    path = write(tmp_path / "a.txt", "\n1\ta, b\n2\tc\n")
    assert read(path, text_column="2") == {"train": ["a, b", "c"]}
    assert texts(path, text_column="2") == ["a, b", "c"]
    with pytest.raises(UserError, match="no column '2'"):
        read(write(path, "1,a b\n"), text_column="2")
    assert read(path, text_column="2", format="csv") == {"train": ["a b"]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("valid.txt test.txt", "no train file"),
        ("train.txt train.old valid.txt test.txt", r"train\.old and train\.txt"),
        ("train.txt eval.txt", r"data\.layout"),
        ("train.py test_model.py validation.py a.py b.py c.py d.py", r"data\.layout"),
        ("README", "no files"),
    ],
)
def test_an_ambiguous_folder_is_refused(names, message, tmp_path):
    for name in names.split():
        write(tmp_path / name, "a b")
    with pytest.raises(UserError, match=message):
        read(tmp_path)
