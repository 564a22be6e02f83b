import csv
import gzip
import io
import os
import random
import re
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from adv_core import UserError
from adv_core.data.columns import Columns
from adv_core.data.records import read_records
from adv_core.data.text import read_lines
from tests.adv_core.data.formats import COMPRESSORS, TABLES, delimited, encoded, reading, write

TEXT_AND_LABEL = Columns([("body",), ("text",)], ["label"])
PAIR = Columns([("de", "en"), ("source", "target")], keys="this", advice="Do that.")
ANY_PAIR = Columns(PAIR.required, headerless=lambda rows: (0, 1))


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=TEXT_AND_LABEL, **keys):
        path = write(tmp_path / name, content)
        return [record.values for record in read_records(path, columns, reading(**keys))]

    return read


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    readable, writable = os.pipe()
    with os.fdopen(readable) as source, os.fdopen(writable, "wb", buffering=0) as sink:
        monkeypatch.setattr(sys, "stdin", source)
        yield sink


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'Title\nLabel;Text\n\nx;"a\nb"\ny;c\n', [(("a\nb", "x"), 4), (("c", "y"), 6)]),
        ("a.tsv", "text\tbody\na\tb\n", [(("b", ""), 2)]),
        (
            "a.jsonl",
            '\n{"label": 7, "TEXT": "a"}\n{"body": null}',
            [(("a", "7"), 2), (("", ""), 3)],
        ),
        ("a.json", '{"text": "a"}\n{"text": "b"}', [(("a", ""), 1), (("b", ""), 2)]),
        ("a.json", '\n ["a", {"text": "b"}] ', [(("a", ""), 1), (("b", ""), 2)]),
        ("a.txt", "one,two\n\n", [(("one,two", ""), 1), (("", ""), 2)]),
    ],
)
def test_the_name_chooses_the_container_and_records_know_their_lines(
    name, content, expected, tmp_path
):
    assert (
        list(read_records(write(tmp_path / name, content), TEXT_AND_LABEL, reading())) == expected
    )


CELLS = st.text("ab 7é字😀,;|\"'\\<&\t\n\u2028", max_size=8).map(lambda text: f"x{text}")


@pytest.mark.parametrize("suffix", [*TABLES, ".tmx"])
@seed(0)
@settings(max_examples=40, deadline=None)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=30),
    compression=st.sampled_from(list(COMPRESSORS)),
)
def test_every_format_gives_back_what_was_written(suffix, rows, compression, tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / f"a{suffix}{compression}"
    write(path, encoded(suffix, ("en", "de"), rows))
    assert [record.values[::-1] for record in read_records(path, PAIR, reading())] == rows


@pytest.mark.parametrize("quoting", [None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@seed(0)
@settings(deadline=None)
@given(rows=st.lists(st.tuples(*[st.text('ab,"', min_size=1, max_size=6)] * 2), max_size=9))
def test_a_tsv_is_read_back_whether_or_not_it_was_quoted(quoting, rows, tmp_path_factory):
    rows = [('er sagt "ja"', 'he says "yes"')] * 20 + rows
    content = "".join(f"{source}\t{target}\n" for source, target in rows)
    if quoting is not None:
        content = delimited(rows, delimiter="\t", quoting=quoting)
    path = write(tmp_path_factory.mktemp("tsv") / "a.tsv", content)
    assert [record.values for record in read_records(path, ANY_PAIR, reading())] == rows


@seed(0)
@settings(deadline=None)
@given(
    rows=st.lists(st.tuples(st.text('a é,"_').map(str.strip), st.text("x7é", max_size=2))),
    compression=st.sampled_from(list(COMPRESSORS)),
)
def test_lines_give_back_their_texts_and_labels(rows, compression, tmp_path_factory):
    lines = (f"__label__{label} {text}\n" if label else f"{text}\n" for text, label in rows)
    path = write(tmp_path_factory.mktemp("lines") / f"a.txt{compression}", "".join(lines))
    assert [record.values for record in read_records(path, TEXT_AND_LABEL, reading())] == rows


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ('de\ten\na\tb\n"Ja."\t"Yes."\n', ('"Ja."', '"Yes."')),
        ('a\tb\n"eins\tone\nzwei"\t"two"\n', ('zwei"', '"two"')),
        ('a\tb\n"Ja, gut."\tFine.\n', ("Ja, gut.", "Fine.")),
        ('"Ja, gut."\tFine.\n5" hoch\t"a, b"\n', ('5" hoch', '"a, b"')),
        ("a\tb\n" * 20_000 + '"""Ja"""\tyes\n', ('"Ja"', "yes")),
        ('"""Ja"""\tyes\n' * 20_000 + '"Ja" sagt er\t"a, b"\n', ('"Ja" sagt er', '"a, b"')),
        ('"a"\t"b"\n"c"\t"d\ne\tf"\n', ("c", "d\ne\tf")),
        ('"a"\t"b"\n"c"\t1.5\n', ("c", "1.5")),
        ("Sprachen\tfr, de, en\n", ("Sprachen", "fr, de, en")),
    ],
    ids=["speech", "unclosed", "excel", "inch", "late", "late text", "spanning", "number", "bare"],
)
def test_a_tsvs_marks_come_off_only_if_a_spreadsheet_could_have_put_them(content, last, read):
    assert read("a.tsv", content, ANY_PAIR)[-1] == last


def test_removed_marks_are_reported_and_a_key_overrides_the_rule(read, capsys):
    assert read("a.tsv", 'de\ten\n"a, b"\tc\n', PAIR) == [("a, b", "c")]
    assert "data.quoting" in capsys.readouterr().err
    assert read("a.tsv", 'de\ten\n"a, b"\tc\n', PAIR, quoting="none") == [('"a, b"', "c")]
    assert read("a.tsv", 'de\ten\n"a"\tc\n', PAIR, quoting="doubled") == [("a", "c")]
    assert read("a.tsv", 'de\ten\n"\\"a"\tc\n', PAIR, quoting="backslash") == [('"a', "c")]


def test_required_names_come_from_one_set(read):
    assert read("a.csv", "de,target,source\na,b,c\n", PAIR) == [("c", "b")]
    with pytest.raises(UserError, match=r"no column 'en'.* 'de', 'target'.*with this.*Do that"):
        read("a.csv", "de,target\na,b\n", PAIR)


@pytest.mark.parametrize(
    "content",
    [
        "message,type\nhello,text\nbye,image\n",
        "message,type\n\nhello,text\n\nbye,text\n",
        "message\nhello\ntext\nbye\n",
    ],
)
def test_a_cell_that_reads_text_is_no_header(content, read):
    with pytest.raises(UserError, match="Its columns are 'message'"):
        read("a.csv", content)


@pytest.mark.parametrize("above", ["Notes\n", "Notes,\n,\n", "Saved by,Ann\n\n", "sep=,\n"])
def test_titles_above_a_header_are_skipped(above, read):
    assert read("a.csv", f"{above}id,text\n1,a\n") == [("a", "")]


def test_a_repeated_header_and_an_unnamed_column_are_skipped(read):
    assert read("a.csv", "de,en,\na,b,c\nde,en,\nd,e,\n", PAIR) == [("a", "b"), ("d", "e")]


@pytest.mark.parametrize("suffix", TABLES)
def test_an_empty_text_in_a_table_of_one_column_keeps_its_row(suffix, read):
    rows = [("a",), ("",), ("b",)]
    assert read(f"a{suffix}", encoded(suffix, ["text"], rows), Columns([("text",)])) == rows


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
def test_nested_fields_are_columns(suffix, read):
    content = encoded(suffix, ["translation", "meta"], [({"de": "ja", "en": "yes"}, {"kind": 3})])
    assert read(f"a{suffix}", content, Columns(PAIR.required, ["meta.kind"])) == [
        ("ja", "yes", "3")
    ]


def test_a_workbook_is_read_from_its_first_visible_sheet(read, capsys):
    book = openpyxl.Workbook()
    book.active.sheet_state = "hidden"
    book.active = sheet = book.create_sheet("Posts")
    for row in [
        ["Title"],
        [],
        [None, "label", "text"],
        [None, 7, "a_x000D_\nb"],
        [],
        [1, "007", 2],
    ]:
        sheet.append(row)
    book.create_sheet("Notes")
    book.save(stream := io.BytesIO())
    assert read("a.xlsx", stream.getvalue()) == [("a\r\nb", "7"), ("2", "007")]
    assert "'Posts'" in capsys.readouterr().err


def test_a_memory_loses_its_formatting_codes_and_its_units_in_other_languages(read, capsys):
    content = """<?xml version="1.0" encoding="UTF-16"?><!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><body>
    <tu><tuv lang="EN-US"><note>no</note><seg>a <bpt>&lt;b></bpt>b<ept/> <hi>c</hi></seg></tuv>
    <tuv xml:lang="de-DE"><seg>ä &amp; o</seg></tuv></tu>
    <tu><tuv xml:lang="fr"><seg>oui</seg></tuv></tu></body></tmx>""".encode("utf-16")
    assert read("a.tmx", content, PAIR) == [("ä & o", "a b c")]
    assert "1 of its units" in capsys.readouterr().err
    with pytest.raises(UserError, match="'EN-US', 'de-DE', 'fr'"):
        read("a.tmx", content, Columns([("es", "en")]))


@pytest.mark.parametrize("value", ['"{}"', 'SYSTEM "{}"'])
def test_no_entity_is_expanded(value, read, tmp_path):
    entity = value.format(write(tmp_path / "other.txt", "other"))
    unit = encoded(".tmx", ["de", "en"], [("a", "HERE")]).decode().replace("HERE", "&e;")
    with pytest.raises(UserError, match="entity &e;"):
        read("a.tmx", f"<!DOCTYPE tmx [<!ENTITY e {entity}>]>{unit}", PAIR)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", [".json", ".parquet", ".xlsx", ".tmx"])
def test_a_file_that_was_cut_short_is_refused(suffix, compression, tmp_path):
    path = write(tmp_path / f"a{suffix}{compression}", encoded(suffix, ["de", "en"], [("a", "b")]))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=re.escape(path.name)):
        list(read_records(path, PAIR, reading()))


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    return stream.getvalue()


@pytest.mark.parametrize(
    "content",
    [zipped(), gzip.compress(b"a"), random.Random(0).randbytes(5000), b"a\0"],
    ids=range(4),
)
def test_a_binary_file_is_refused(content, read):
    with pytest.raises(UserError, match=r"a\.csv is not UTF-8 text"):
        read("a.csv", content)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("compression", ["", ".gz"])
def test_another_encoding_is_refused_until_it_is_named(encoding, compression, tmp_path):
    path = write(tmp_path / f"a.txt{compression}", "un café noir\n".encode(encoding))
    with pytest.raises(UserError, match=r"data\.encoding"):
        list(read_lines(path))
    assert list(read_lines(path, encoding)) == ["un café noir"]


@pytest.mark.parametrize(
    "content",
    [
        "text\na\n",
        "id;text\n1;a\n",
        "topic,body\n1,a\n",
        "Notes\nlabel\ttext\n\ta\n",
        '{"text": "a"}\n',
        '[\n{"text": "a"}]\n',
    ],
)
def test_a_table_on_standard_input_is_refused_and_both_cures_work(content, pipe, read):
    pipe.write(content.encode())
    pipe.close()
    with pytest.raises(UserError, match=r"Standard input looks like.*format=lines") as caught:
        list(read_records(Path("-"), TEXT_AND_LABEL, reading()))
    suggested = re.search(r"format=(\w+)", str(caught.value))[1]
    assert read("a", content, format=suggested) == [("a", "")]
    assert [text for text, _ in read("a.csv", content, format="lines")] == content.splitlines()


@pytest.mark.parametrize(
    ("file_format", "header", "line"),
    [("", "", "a"), ("csv", "label,text\n", ",a"), ("jsonl", "", '{"text": "a"}')],
)
def test_each_record_of_a_pipe_comes_before_the_next_is_written(file_format, header, line, pipe):
    records = read_records(Path("-"), TEXT_AND_LABEL, reading(format=file_format))
    pipe.write(header.encode())
    for _ in range(3):
        pipe.write(f"{line}\n".encode())
        assert next(records).values == ("a", "")


def test_a_sentence_that_ends_in_a_columns_name_is_read_as_text(read):
    assert read("a.txt", "Question, text\n") == [("Question, text", "")]


def test_a_parquet_file_can_come_through_a_pipe(pipe):
    pipe.write(encoded(".parquet", ["text"], [["a"]]))
    pipe.close()
    assert list(read_records(Path("-"), TEXT_AND_LABEL, reading(format="parquet"))) == [
        (("a", ""), 1)
    ]


def test_a_mistyped_format_is_refused(read):
    with pytest.raises(UserError, match="Did you mean parquet"):
        read("a", "", format="parqet")
