"""Clusters, near-copies, topics and searches, with the user's ids."""

import csv
import json
import shutil

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from adv_core import UserError, load_run, train
from adv_core.analysis.page import render
from adv_core.cli import main
from adv_docgan import plots
from adv_docgan.listing import write_table
from adv_docgan.report import DocumentReporter
from tests.adv_docgan.conftest import TOPICS, labelled_texts, write_csv
from tests.models import write_data
from tests.stored_runs import FOLDER

LONG_ID = "12345678901234567890123"
COPY = "the village hive lost its queen and the swarm left yesterday"
ROWS = [
    ("007", "bees", COPY),
    ("7", "", ""),
    *((f"{n:04}", *row) for n, row in enumerate(labelled_texts(90))),
    (LONG_ID, "bees", f"{COPY.title()}!"),
    ("007", "bees", COPY.replace("swarm", "swarms")),
    ("", "chess", "rook pawn"),
]


@pytest.fixture(scope="module")
def run(tiny_documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ids")
    path = write_csv(folder / "posts.csv", [("key", "label", "text"), *ROWS])
    config = tiny_documents(data__path=str(path), data__id_column="key", max_steps=100)
    return train(config, folder / "run")


@pytest.fixture
def printed(run, capsys):
    def command(*arguments):
        main([*arguments, f"--workdir={run.workdir}"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return command


def test_every_row_has_one_cluster_and_its_own_id(run, printed):
    found = printed("cluster", "--count=3", "--top=3")
    assert found == run.cluster(3, top=3)
    members = sorted((member["row"], member["id"]) for one in found for member in one["members"])
    assert members == [(row, given or None) for row, (given, _, _) in enumerate(ROWS)]
    for one in found[:3]:
        (label,) = {ROWS[member["row"]][1] for member in one["members"]}
        assert len(set(one["words"]) & set(TOPICS[label])) == len(one["documents"]) == 3
    assert (found[3]["cluster"], found[3]["members"][0]["id"]) == (None, "7")


def test_the_table_of_clusters_has_a_row_for_each_document(run, printed, tmp_path):
    printed("cluster", "--count=3", f"--output={tmp_path}/x.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "x.xlsx").active.values
    assert header == ("source", "id", "label", "text", "cluster", "words")
    numbers = {x["row"]: one["cluster"] for one in run.cluster(3) for x in one["members"]}
    expected = [(given or None, numbers[row]) for row, (given, _, _) in enumerate(ROWS)]
    assert [(row[1], row[4]) for row in rows] == expected


def test_duplicates_in_the_corpus_are_those_in_it_as_an_input(run, printed, tmp_path):
    found = printed("duplicates", "--threshold=0.8", f"--output={tmp_path}/x.csv")
    assert found == printed("duplicates", "--threshold=0.8", f"--input={run.config.data.path}")
    assert [document["id"] for document in found[0]["documents"]] == ["007", LONG_ID, "007"]
    assert (tmp_path / "x.csv").read_text().splitlines()[1] == f"posts.csv:2,007,bees,{COPY},0,1.0"


def test_a_file_of_queries_gets_what_each_query_gets(run, printed, tmp_path):
    queries = [("01", "village hive"), ("02", ""), ("01", "gale swarms"), ("04", "qqxz")]
    path = write_csv(tmp_path / "q.csv", [("key", "text"), *queries])
    found = printed("search", f"--input={path}", "--top=4")
    assert [(one["id"], one["text"]) for one in found] == queries
    expected = [run.search("village hive", 4), [], run.search("gale swarms", 4), []]
    assert [one["hits"] for one in found] == expected
    assert expected[0] == run.search("village hive", 1000)[:4]


def test_a_typical_document_gets_its_topic_back(run):
    listed = run.topics()
    *found, blank = run.topics(texts=[*(one["documents"][0]["text"] for one in listed), ""])
    main_topics = [(one["topics"][0]["unit"], one["topics"][0]["words"]) for one in found]
    assert main_topics == [(one["unit"], one["words"]) for one in listed]
    assert blank["topics"] == []


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet"])
def test_a_number_as_an_id_keeps_every_digit(name, printed, tmp_path):
    rows = [{"n": n, "text": text} for n, text in [(2**62 + 1, "hive"), (None, "rook"), (0, None)]]
    (tmp_path / "x.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "x.parquet")
    flags = f"--input={tmp_path / name}", "--config.data.id_column=n"
    printed("embed", *flags, f"--output={tmp_path}/v.npy")
    assert (tmp_path / "v.ids.txt").read_text() == "4611686018427387905\n\n0\n"
    assert [one["id"] for one in printed("topics", *flags)] == ["4611686018427387905", None, "0"]


def test_an_input_may_lack_the_runs_ids_but_not_those_named_for_it(printed, tmp_path, capsys):
    (tmp_path / "q.txt").write_text("hive\n")
    assert "id" not in printed("topics", f"--input={tmp_path}/q.txt")[0]
    with pytest.raises(SystemExit, match="2"):
        printed("topics", f"--input={tmp_path}/q.txt", "--config.data.id_column=ticket")
    assert "no ids in data.id_column='ticket'" in capsys.readouterr().err


def test_without_its_corpus_a_run_has_its_ids_and_clusters(run, monkeypatch):
    moved = load_run(run.workdir)
    monkeypatch.setattr(moved, "has_dataset", lambda: False)
    for own, other in zip(moved.cluster(3), run.cluster(3), strict=True):
        assert own["members"] == other["members"]
        assert set(own["words"]) & set(other["words"]) or own["cluster"] is None
    with pytest.raises(UserError, match="give the documents as --input"):
        moved.duplicates()


def test_the_keys_of_a_dict_of_texts_are_ids(run):
    texts = {"1e5": COPY, 7: "rook pawn", "007": COPY}
    assert [one["id"] for one in run.search(texts=texts)] == ["1e5", "7", "007"]
    assert [x["id"] for x in run.cluster(2, texts=texts)[0]["members"]] == ["1e5", "007"]
    assert [x["id"] for x in run.duplicates(texts)[0]["documents"]] == ["1e5", "007"]
    assert run.embed(texts).tolist() == run.embed([*texts.values()]).tolist()


def test_the_report_shows_a_cluster_by_an_id_as_typed_and_no_text(run, monkeypatch):
    listing = run._listing
    monkeypatch.setattr(run, "_listing", listing._replace(ids=[f"<b>{x}" for x in listing.ids]))
    monkeypatch.setattr(plots, "map_points", lambda vectors, _: (np.arange(9), vectors[:9, :2]))
    monkeypatch.setattr(plots, "image_of", lambda _, about: about)
    sections = DocumentReporter().sections({"it": run})
    (section,) = (one for one in sections if one.title == "Clusters of it")
    *found, _ = run.cluster(top=5)
    assert [row[2] for row in section.parts[-1].rows] == [", ".join(x["words"]) for x in found]
    page, typical = render("", [section]), found[0]["documents"][0]
    assert f"&lt;b&gt;{typical['id'].removeprefix('<b>')}" in page
    assert typical["text"] not in page


def test_no_texts_get_no_answers(run):
    assert run.search(texts=[]) == run.topics(texts=[]) == run.duplicates([]) == []


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        ("search", {}, "either --query"),
        ("search", {"query": "hive", "texts": ["hive"]}, "either --query"),
        ("duplicates", {"threshold": 70}, "at most 1"),
        ("cluster", {"output": "x.npy"}, "must end in .csv or .xlsx"),
        ("cluster", {"texts": ["qqxz"]}, "nothing to cluster"),
    ],
)
def test_a_mistake_is_refused(method, keywords, message, run):
    with pytest.raises(UserError, match=message):
        getattr(run, method)(**keywords)


@pytest.mark.parametrize("method", ["cluster", "duplicates"])
def test_a_table_does_not_replace_the_corpus(method, run):
    with pytest.raises(UserError, match="also an input"):
        getattr(run, method)(output=run.config.data.path)


def test_a_spreadsheet_takes_no_text_for_a_formula(tmp_path):
    texts = ["=1+1", " @x", "-1+2", "-12", "#N/A", "a\x07b"]
    for name in ("x.csv", "x.xlsx"):
        write_table(tmp_path / name, ["text"], [{"text": text} for text in texts])
    _, *cells = openpyxl.load_workbook(tmp_path / "x.xlsx").active["A"]
    assert [(x.value, x.data_type) for x in cells] == [(x, "s") for x in [*texts[:-1], "a b"]]
    with (tmp_path / "x.csv").open(newline="") as file:
        assert [x for (x,) in csv.reader(file)][1:] == ["'=1+1", "' @x", "'-1+2", *texts[3:]]


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_run_has_the_commands(version, tmp_path, monkeypatch):
    workdir = shutil.copytree(FOLDER / str(version) / "adm", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert sum(one["size"] for one in load_run(workdir).cluster()) == 72
    write_data("adm", tmp_path)
    old = load_run(workdir)
    assert sum(one["size"] for one in old.cluster()) == 90
    assert old.duplicates(threshold=0.5)[0]["size"] > 1
    assert old.topics(texts="hive nectar")[0]["topics"]
    assert "id" not in old.search(texts="hive")[0]["hits"][0]
