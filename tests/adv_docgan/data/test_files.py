import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adv_core import UserError, load_config
from adv_docgan.data import sources
from adv_docgan.data.sources import find_files, load_collection, read_documents
from tests.adv_core.data.formats import TABLES, encoded, write
from tests.adv_docgan.conftest import labelled_texts, write_csv

ROWS = labelled_texts(30)


def data(**keys):
    section = load_config("adm").data
    section.update(keys)
    return section


def as_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def table(header=("label", "text"), change=lambda label, text: (label, text), **dialect):
    return as_text([header, *(change(*row) for row in ROWS)], **dialect)


def load(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_collection(data(path=str(path), **keys), None)


SAME = {
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "loose-quotes.tsv": "label\ttext\n" + "".join(f'{label}\t"{text}\n' for label, text in ROWS),
    "quoted-breaks.tsv": table(change=lambda a, b: (a, b.replace(" ", "\n", 1)), delimiter="\t"),
    "marked.CSV": "\ufeff" + table(lineterminator="\r\n"),
    "spaced.csv": table((" Label", "TEXT "), lambda a, b: (f"{a} ", b)).replace(',"', ', "'),
    "titled.csv": "Text,\nExported on Monday; by hand\n,\n" + table(),
    "empty-rows.csv": table().replace("\n", "\n,\n\n  \n"),
    "breaks.csv": table(change=lambda a, b: (a, b.replace(" ", '\n"', 1).replace(" ", "\r"))),
    "more-columns.csv": table(("", "text", "day", "label", ""), lambda a, b: (1, b, "x", a, "")),
    "long.csv": table(change=lambda a, b: (a, b + " " * 140_000)),
    "packed.csv.gz": gzip.compress(table().encode()),
    "lines.jsonl": "\n\n".join(json.dumps({"Label": a, "text": b, "n": []}) for a, b in ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_users_save_it_equals_the_clean_one(name, tmp_path):
    clean, other = load(tmp_path / "clean.csv", table()), load(tmp_path / name, SAME[name])
    assert list(zip(clean.labels, clean.snippets, strict=True)) == ROWS
    assert other.fingerprint == clean.fingerprint


@given(
    rows=st.lists(st.tuples(st.sampled_from(["NA", "007", "7"]), st.text('ab,;"\n\t|'))),
    separator=st.sampled_from(",;|"),
)
def test_whatever_the_csv_module_writes_is_read_back(rows, separator, tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    write_csv(path, [("label", "text"), *rows], delimiter=separator)
    assert [(d.label, d.text) for d in read_documents(path, data())] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table(("topic", "body")), r"'topic', 'body'.*data\.text_column"),
        ("a.jsonl", '{"topic": 1, "body": ""}', r"'topic', 'body'.*data\.text_column"),
        ("a.csv", table() + "bees,hive, swarm\n", "line 32, has 3 fields where 2"),
        ("a.csv", table() + 'bees,"hive\nbees,swarm\n', "line 32: .*quotation mark"),
        ("a.csv", table(("Text", "text")), "2 columns named"),
        ("a.csv", "label,text\n", "no words"),
        ("a.txt", "one\ntwo\n", "2 documents"),
        ("a.jsonl", '{"text": "a"}\n7', "line 2, is not a JSON object"),
        ("a.jsonl", '{"text": ["a"]}', "a list or an object"),
        ("a.xlsx", "PK", "as an Excel workbook"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path / name, content)


def test_other_column_names_can_be_chosen_and_a_mistyped_one_is_refused(tmp_path):
    clean, content = load(tmp_path / "clean.csv", table()), table(("topic", "body"))
    other = load(tmp_path / "a.csv", content, text_column="body", label_column="topic")
    assert other.fingerprint == clean.fingerprint
    with pytest.raises(UserError, match=r"no labels in .*topc"):
        load(tmp_path / "a.csv", text_column="body", label_column="topc")


def test_labels_that_are_switched_off_are_not_read(tmp_path):
    content = '{"text": "a", "label": ["x", "y"]}\n' * 10
    assert load(tmp_path / "a.jsonl", content, label_column="").labels == [""] * 10


def test_a_text_files_blank_lines_keep_their_rows(tmp_path):
    collection = load(tmp_path / "a.txt", "one, two\n\n" * 6)
    assert collection.counts.sum(axis=1).tolist() == [2, 0] * 6
    assert collection.sources[:2] == ["a.txt:1", "a.txt:2"]


def test_a_folder_per_label_ignores_hidden_files(tmp_path):
    for number, (label, text) in enumerate(ROWS):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{number:02}.txt").write_text(text, encoding="utf-8")
    for hidden in (".DS_Store", "bees/.DS_Store", "bees/Thumbs.db", "README"):
        (tmp_path / hidden).write_bytes(b"\xff\0")
    collection = load(tmp_path)
    assert sorted(zip(collection.labels, collection.snippets, strict=True)) == sorted(ROWS)
    assert collection.sources[0] == "bees/02.txt"
    (tmp_path / "bees").rename(tmp_path / "apiary")
    assert load(tmp_path).labels[0] == "apiary"


@pytest.mark.parametrize(
    ("header", "separator"), [([], ","), ([], ";"), ([("label", "text")], ",")]
)
def test_three_files_keep_their_splits_and_first_rows(header, separator, tmp_path):
    for name, rows in {"training": ROWS[:20], "validation": ROWS[20:24], "test": ROWS[24:]}.items():
        write_csv(tmp_path / f"{name}.csv", [*header, *rows], delimiter=separator)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "origin.txt").write_text("This is no label.")
    collection = load(tmp_path)
    assert list(zip(collection.labels, collection.snippets, strict=True)) == ROWS
    assert collection.splits == ["train"] * 20 + ["valid"] * 4 + ["test"] * 6


def read(path, **keys):
    return [(one.label, one.text) for one in read_documents(path, data(**keys))]


@pytest.mark.parametrize("suffix", TABLES)
def test_every_format_gives_the_same_documents(suffix, tmp_path):
    assert read(write(tmp_path / f"a{suffix}", encoded(suffix, ["label", "text"], ROWS))) == ROWS


def test_fasttexts_labels_are_labels(tmp_path):
    path = write(tmp_path / "a.txt", "__label__a __label__b one\ntwo __label__c\nx__label__d\n")
    assert read(path) == [("a", "one"), ("c", "two"), ("", "x__label__d")]
    assert read(path, label_column="")[0] == ("", "one")


@pytest.mark.parametrize("name", ["a.csv", "train.csv"])
def test_a_mistyped_text_column_does_not_fall_back(name, tmp_path):
    path = write(tmp_path / name, table())
    with pytest.raises(UserError, match="no column 'txet'"):
        read(path if name == "a.csv" else tmp_path, text_column="txet")


@pytest.mark.parametrize("suffix", TABLES)
def test_an_unused_column_is_named_with_the_key_that_reads_it(suffix, tmp_path, capsys):
    path = write(tmp_path / f"a{suffix}", encoded(suffix, ["category", "text"], ROWS))
    assert read(path, label_column="category") == ROWS
    assert read(path, label_column="") == [("", text) for _, text in ROWS]
    assert not capsys.readouterr().err
    read(path)
    assert "'category'. If one holds the labels" in capsys.readouterr().err


def test_a_label_a_title_and_a_body_need_no_header_in_a_folder_of_splits(tmp_path):
    rows, expected = [(a, b[:9], b) for a, b in ROWS], [(a, f"{b[:9]}\n{b}") for a, b in ROWS]
    write_csv(tmp_path / "train.csv", rows[:20])
    write_csv(tmp_path / "test.csv", rows[20:])
    assert read(tmp_path) == expected
    with pytest.raises(UserError, match="by number"):
        read(tmp_path / "test.csv")
    assert read(tmp_path / "test.csv", text_column="2,3", label_column="1") == expected[20:]


@pytest.mark.parametrize(
    ("rows", "text_column", "label_column"),
    [
        ([(b, a) for a, b in ROWS], "1", "2"),
        ([(number, *row) for number, row in enumerate(ROWS)], "3", "2"),
        ([("category", "body"), *ROWS], "body", "category"),
        ([("v1", "v2"), *ROWS], "v2", "v1"),
        ([("Kategorie", "Beitrag"), *ROWS], "Beitrag", "Kategorie"),
    ],
)
def test_columns_in_another_order_are_not_guessed(rows, text_column, label_column, tmp_path):
    write_csv(tmp_path / "train.csv", rows)
    with pytest.raises(UserError, match=r"data\.text_column"):
        read(tmp_path)
    assert read(tmp_path, text_column=text_column, label_column=label_column) == ROWS


def test_an_unfamiliar_header_of_three_columns_is_refused(tmp_path):
    rows = [(label, text[:9], text) for label, text in ROWS]
    write_csv(tmp_path / "train.csv", [("Class Index", "Headline", "Summary"), *rows])
    with pytest.raises(UserError, match="'Class Index', 'Headline', 'Summary'"):
        read(tmp_path)
    assert read(tmp_path, text_column="summary", label_column="class index") == ROWS


@pytest.mark.parametrize(("header", "column"), [([("id", "post")], "post"), ([], "2")])
def test_ids_are_not_taken_for_labels(header, column, tmp_path):
    write_csv(tmp_path / "train.csv", [*header, *enumerate(text for _, text in ROWS)])
    with pytest.raises(UserError, match=r"data\.text_column"):
        read(tmp_path)
    assert read(tmp_path, text_column=column, label_column="") == [("", text) for _, text in ROWS]


def test_a_short_first_row_with_a_known_label_is_kept_and_shown(tmp_path, capsys):
    write_csv(tmp_path / "train.csv", rows := [(ROWS[-1][0], "Thanks"), *ROWS])
    assert read(tmp_path) == rows
    assert "without a header. Its first example is 'Thanks'" in capsys.readouterr().err


@pytest.mark.parametrize("top", ["", "train"])
@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_in_a_labels_folder_gives_its_rows(suffix, top, tmp_path, capsys):
    for label in "ab":
        content = encoded(suffix, ["author", "text"], [("Ann", "é"), ("Bo", label)])
        write(tmp_path / top / label / f"1{suffix}", content)
    assert read(tmp_path) == [("a", "é"), ("a", "a"), ("b", "é"), ("b", "b")]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        ("car/1.txt train/1.txt", "auto"),
        ("school/test.txt travel/train.txt", "auto"),
        ("hiring/1.txt testing/1.txt training/1.txt", "labels"),
        ("a/test.txt a/train.txt b/1.txt", "labels"),
    ],
)
def test_labels_and_their_documents_may_be_named_like_splits(names, layout, tmp_path):
    for name in names.split():
        write(tmp_path / name, name)
    assert read(tmp_path, layout=layout) == [(name.split("/")[0], name) for name in names.split()]
    if layout != "auto":
        with pytest.raises(UserError, match=r"data\.layout"):
            read(tmp_path)


def test_a_stray_table_in_a_labels_folder_is_refused_and_both_cures_work(tmp_path):
    for name in ("a/1.txt", "b/2.txt"):
        write(tmp_path / name, name)
    stray = write(tmp_path / "b/meta.json", '{"n": 1}')
    with pytest.raises(UserError, match=r"meta\.json.*move it out.*format=lines"):
        read(tmp_path)
    assert read(tmp_path, format="lines")[-1] == ("b", '{"n": 1}')
    stray.unlink()
    assert read(tmp_path) == [("a", "a/1.txt"), ("b", "b/2.txt")]


def test_a_hubs_configurations_are_no_labels(tmp_path):
    for name in ("en/train", "en/test", "de/train", "de/test"):
        write(tmp_path / f"{name}.csv", table())
    with pytest.raises(UserError, match="just the splits"):
        read(tmp_path)
    assert [file.split for file in find_files(tmp_path / "en", "auto")] == ["train", "test"]


def test_numbered_columns_are_taken_from_text_with_tabs(tmp_path):
    path = write(tmp_path / "a.txt", as_text(ROWS, delimiter="\t"))
    assert read(path, text_column="2", label_column="1") == ROWS


def test_several_columns_can_be_the_text(tmp_path):
    path = write(tmp_path / "a.csv", "title,label,body\na,x,b\n")
    assert read(path, text_column="title,body") == [("x", "a\nb")]


@pytest.mark.parametrize("others", [[], ["old/a.txt"], ["a/1.txt", "b/2.txt"], ["train times.txt"]])
def test_a_folder_of_loose_files_loses_none(others, tmp_path):
    names = ["1.txt", "2.txt.gz", "3.txt", "blood test.txt", *others]
    for name in [*names, "README.md", ".DS_Store"]:
        write(tmp_path / name, f"{name}\nand more\n")
    assert read(tmp_path) == [("", f"{name}\nand more") for name in sorted(names)]


def test_a_runs_own_files_are_no_documents_in_a_flat_folder(tmp_path):
    write(tmp_path / "config.json", '{"format_version": 1, "data_fingerprint": ""}')
    for name in ("a.txt", "vocabulary.txt", "metrics.jsonl", "report.html", "evaluation/b.txt"):
        write(tmp_path / name, name)
    assert read(tmp_path) == [("", "a.txt")]


def test_a_stray_file_beside_the_labels_folders_is_reported(tmp_path, capsys):
    for name in ("a/1.txt", "b/2.txt", "notes.txt"):
        write(tmp_path / name, name)
    assert read(tmp_path, layout="flat") == [("", "a/1.txt"), ("", "b/2.txt"), ("", "notes.txt")]
    assert read(tmp_path) == [("a", "a/1.txt"), ("b", "b/2.txt")]
    assert "notes.txt" in capsys.readouterr().err


def test_a_download_from_a_hub_is_read_with_its_shards(tmp_path):
    write(tmp_path / "README.md", "About the data.")
    parts = {"train-0-of-2": ROWS[:9], "train-1-of-2": ROWS[9:20], "test-0-of-1": ROWS[20:]}
    for name, rows in parts.items():
        write(tmp_path / "data" / f"{name}.parquet", encoded(".parquet", ["label", "text"], rows))
    assert read(tmp_path) == ROWS
    assert [file.split for file in find_files(tmp_path, "auto")] == ["train", "train", "test"]


def test_a_file_that_is_too_long_for_one_document_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_DOCUMENT_LENGTH", 10)
    write(tmp_path / "a.txt", "four\n" * 3)
    with pytest.raises(UserError, match="over 10 characters"):
        read(tmp_path)
