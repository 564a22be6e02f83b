import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adv_core import UserError
from adv_lm.nmt.data.corpora import in_words
from adv_lm.nmt.data.sources import find_files, read_input, read_input_pairs, read_pairs
from tests.adv_core.data.formats import TABLES, delimited, encoded, reading, write
from tests.adv_lm.nmt.conftest import SPLITS, TABLE, contents, load, table, write_folder

PAIRS = [("eins, zwei", "one, two"), ('er sagt "ja"', 'he says "yes"'), ("drei", "three")] * 2


def data(**keys):
    return reading(**{"columns": "", "source": "de", "target": "en"} | keys)


def read(path, **keys):
    section = data(**keys)
    splits = find_files(path, (section.source, section.target))
    return {split: list(read_pairs(files, section)) for split, files in splits.items()}


def tabbed(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("suffix", [*TABLES, ".tmx"])
def test_every_format_trains_and_is_an_input(suffix, tmp_path):
    pairs = [*PAIRS, ("", "nothing")]
    path = write(tmp_path / f"de-en{suffix}", encoded(suffix, ["de-DE", "en-GB"], pairs))
    assert read(path) == read(tmp_path) == {"train": pairs}
    assert list(read_input_pairs(path, data())) == pairs
    assert list(read_input(path, data())) == [source for source, _ in pairs]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.txt", "\t"), ("a.csv", ",")])
def test_a_spreadsheets_pairs_need_no_header(name, separator, tmp_path):
    assert read(write(tmp_path / name, delimited(PAIRS, delimiter=separator))) == {"train": PAIRS}


def test_a_third_column_is_left_out_with_a_note(tmp_path, capsys):
    path = write(tmp_path / "a.txt", tabbed((*pair, "Made up") for pair in PAIRS))
    assert read(path) == {"train": PAIRS}
    assert "third column is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        ([(n, de, n + 9, en) for n, (de, en) in enumerate(PAIRS)], {"columns": "2,4"}),
        ([("fr", "en"), *PAIRS], {"source": "fr"}),
    ],
)
def test_unclear_columns_are_refused_and_the_cure_works(rows, keys, tmp_path):
    path = write(tmp_path / "a.tsv", tabbed(rows))
    with pytest.raises(UserError, match=r"data\.columns.*data\.source"):
        read(path)
    assert read(path, **keys) == {"train": PAIRS}
    assert list(read_input(path, data(**keys))) == [source for source, _ in PAIRS]


@pytest.mark.parametrize("first", [("Vorwort", "Preface"), ("Deutschland", "Germany")])
def test_a_first_row_that_may_be_a_pair_is_kept_and_shown(first, tmp_path, capsys):
    pairs = [first, *PAIRS]
    assert read(write(tmp_path / "a.tsv", tabbed(pairs))) == {"train": pairs}
    assert f"first example is {first[0]!r}, {first[1]!r}" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["{}", "s{}", "doc-{:03}"])
def test_ids_beside_the_pairs_are_no_sources_but_numbers_may_be(form, tmp_path):
    rows = [(form.format(n), *pair) for n, pair in enumerate(PAIRS, start=7)]
    path = write(tmp_path / "a.tsv", tabbed(rows))
    with pytest.raises(UserError, match=r"data\.columns"):
        read(path)
    assert read(path, columns="2,3") == {"train": PAIRS}
    assert list(read_input(path, data(columns="2"))) == [source for source, _ in PAIRS]
    numbers = [row[:2] for row in rows]
    assert read(write(path, tabbed(numbers))) == {"train": numbers}


def test_a_csv_without_a_header_is_not_cut_at_punctuation(tmp_path):
    line = "ein Kind, ein Boot, ein Garten"
    path = write(tmp_path / "a.csv", f"{line}\n")
    for refused in (lambda: list(read_input(path, data())), lambda: read(path)):
        with pytest.raises(UserError, match=r"data\.columns"):
            refused()
    assert list(read_input(path, data(format="lines"))) == [line]
    assert read(path, columns="1,2") == {"train": [("ein Kind", "ein Boot")]}
    assert read(write(path, f'"{line}",a child\n')) == {"train": [(line, "a child")]}
    assert list(read_input(write(path, "ja; nein\n"), data())) == ["ja; nein"]


@pytest.mark.parametrize("name", ["{}/a.{}", "data/{}.{}", "a/b/{}/{}.txt"])
def test_splits_may_be_folders_or_lie_in_one(name, tmp_path):
    for split in ("train", "test"):
        for language in ("de", "en"):
            write(tmp_path / name.format(split, language), f"{split} {language}")
    assert read(tmp_path) == {
        split: [(f"{split} de", f"{split} en")] for split in ("train", "test")
    }


def test_a_hubs_language_pairs_are_not_merged(tmp_path):
    for name in ("de-en/train", "de-en/test", "fr-en/train", "fr-en/test"):
        write(tmp_path / f"{name}.tsv", tabbed(PAIRS))
    with pytest.raises(UserError, match="each have splits"):
        read(tmp_path)
    assert read(tmp_path / "de-en") == {"train": PAIRS, "test": PAIRS}


def test_pairs_that_are_named_for_no_split_are_reported(tmp_path, capsys):
    for name in ("train.de", "train.en", "newstest2014.de", "newstest2014.en"):
        write(tmp_path / name, "a")
    assert list(read(tmp_path)) == ["train"]
    assert "newstest2014.de, newstest2014.en" in capsys.readouterr().err


def test_plain_sentences_are_not_split_at_their_commas(tmp_path):
    with pytest.raises(UserError, match="a tab"):
        read(write(tmp_path / "a.txt", "eins, zwei\ndrei, vier\n"))


def test_a_corpus_from_opus_is_read_by_its_folder_or_either_file(tmp_path):
    for side, language in enumerate(["de", "en"]):
        write(tmp_path / f"Notes.de-en.{language}", tabbed([pair[side]] for pair in PAIRS))
    for name in ("README", "Notes.de-en.ids", "Notes.de-en.xml"):
        write(tmp_path / name, "other")
    assert read(tmp_path) == read(tmp_path / "Notes.de-en.en") == {"train": PAIRS}
    write(tmp_path / "test.tsv", tabbed(PAIRS[:2]))
    assert read(tmp_path) == {"train": PAIRS, "test": PAIRS[:2]}


def test_two_shards_are_not_taken_for_a_source_and_a_target(tmp_path):
    for number in range(2):
        rows = [[{"de": source, "en": target}] for source, target in PAIRS]
        write(tmp_path / f"train-{number}-of-2.parquet", encoded(".parquet", ["translation"], rows))
    assert read(tmp_path) == {"train": PAIRS * 2}


def test_plain_input_keeps_every_line_as_it_is(tmp_path):
    path = write(tmp_path / "a.txt", '"eins"\tzwei\n\n \n')
    assert list(read_input(path, data())) == ['"eins"\tzwei', "", " "]


# Through the loader, which tidies and stores the pairs.


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"end": "\r\n", "encoding": "utf-8-sig"},
        {"end": "\u2028\x85\r \x0c\t\n"},
        {"name": "{split}.de-en.{language}"},
        {"name": "My {split}_{language}.TXT"},
        {"name": "{language}.{split}"},
    ],
    ids=str,
)
def test_a_folder_gives_the_same_pairs_however_it_was_saved(form, tmp_path, numbers):
    pairs = load(write_folder(tmp_path, **form))
    assert contents(pairs) == SPLITS
    assert pairs.fingerprint == load(numbers).fingerprint


def test_gzip_blank_last_lines_and_other_files_change_nothing(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "train.de.gz").write_bytes(
        gzip.compress((tmp_path / "train.de").read_bytes() + b"\n")
    )
    (tmp_path / "train.de").rename(tmp_path / "train.fr")
    (tmp_path / ".train.en.swp").touch()
    assert contents(load(tmp_path)) == SPLITS


@given(pairs=st.lists(st.tuples(*[st.text('aß ,"\t\u2028\x85', max_size=4)] * 2)))
def test_any_two_files_stay_aligned_around_empty_lines(pairs, tmp_path_factory):
    pairs = [*pairs, ("Ende", "end")]
    folder = write_folder(tmp_path_factory.mktemp("pairs"), {"train": pairs})
    found = read(folder)["train"]
    assert [(a.split(), b.split()) for a, b in found] == [(a.split(), b.split()) for a, b in pairs]


def test_the_keys_choose_the_direction(numbers):
    assert contents(load(numbers, source="en", target="de"))["test"][0] == in_words(26)[::-1]


def test_files_of_unequal_length_are_refused_with_both_counts(tmp_path):
    write_folder(tmp_path, {"train": [("a", "b")] * 400})
    (tmp_path / "train.en").write_text("b\n" * 397)
    with pytest.raises(UserError, match=r"train\.de has 400 lines, but .*train\.en has 397"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.fr", "train.en"], "data.source and data.target"),
        (["train.de", "train.en", "test.en"], "not both test.de and test.en"),
        (["train.de", "train.en", "train.old.de"], "several files for one split"),
        (["corpus.fr", "corpus.es"], "no train table"),
        (["train.de", "train.en"], "no train pairs"),
    ],
)
def test_an_unusable_folder_is_refused_by_its_cause(names, message, tmp_path):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "lines",
    [
        ["", *TABLE[:5], "\t", *TABLE[5:], ""],
        ["DE\tEN", *TABLE],
        ["Numbers, first draft", "", "Source\tTarget", *TABLE],
        ["id\ten\tde", *(f"7\t{english}\t{german}" for german, english in SPLITS["train"])],
        [f"{line}\t\t" for line in TABLE],
    ],
    ids=["empty rows", "header", "title", "other columns", "empty columns"],
)
def test_a_table_gives_the_same_pairs_however_it_was_saved(lines, tmp_path):
    assert contents(load(table(tmp_path, lines))) == contents(load(table(tmp_path, TABLE)))


def test_a_quotation_mark_is_text_and_swallows_no_line(tmp_path):
    for split in SPLITS:
        table(tmp_path, ["a\tb", '"eins\tone', 'zwei"\t"two"'], f"{split}.tsv")
    assert contents(load(tmp_path))["test"][1:] == [('"eins', "one"), ('zwei"', '"two"')]


@pytest.mark.parametrize("separator", ",;|")
def test_a_header_names_another_separator(separator, tmp_path):
    rows = [["Sayings"], ["EN", "DE"], ['a "b", c', "d;\ne|f"], [], ["two", "zwei"]]
    for split in SPLITS:
        with (tmp_path / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(rows)
    assert contents(load(tmp_path))["test"] == [("d; e|f", 'a "b", c'), ("zwei", "two")]
    with pytest.raises(UserError, match="line 2, has 3 fields where 2"):
        load(table(tmp_path, [f"de{separator}en", separator.join("abc")]))


def test_quotation_marks_around_every_cell_come_off(tmp_path):
    for split in SPLITS:
        table(
            tmp_path,
            ['"de"\t"en"', '"die ""Eins"""\t"the ""one"""', '"zwei"\t"two"'],
            f"{split}.tsv",
        )
    assert contents(load(tmp_path))["test"] == [('die "Eins"', 'the "one"'), ("zwei", "two")]


@pytest.mark.parametrize(("line", "count"), [("eins,one", "1 fields"), ("a\tb\tc", "3 fields")])
def test_a_row_that_is_not_a_pair_is_refused_by_its_number(line, count, tmp_path):
    with pytest.raises(UserError, match=f"line 31, has {count} where 2"):
        load(table(tmp_path, [*TABLE[:30], line]))
