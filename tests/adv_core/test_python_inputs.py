"""`train`'s `data` and `on_metrics`."""

import datetime
import json

import numpy as np
import pyarrow
import pytest

from adv_core import UserError, train
from adv_core.config import find_task, flatten
from adv_core.data.in_memory import save_examples
from adv_core.workdir.metrics import read_log
from tests.adv_docgan.conftest import labelled_texts
from tests.adv_lm.nmt.conftest import SPLITS
from tests.models import config_of
from tests.support import sentences

RECORDS = {
    "lm": [{"text": text} for text in sentences(200)],
    "nmt": [{"de": source, "en": target} for source, target in SPLITS["train"]],
    "adm": [{"text": text, "label": label} for label, text in labelled_texts(90)],
}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def examples(model, path, split):
    config = config_of(model, path)
    loader = find_task(config.task).run_class.loader_class(config.data)
    return list(loader.examples(None, split))


@pytest.mark.parametrize("model", RECORDS)
def test_records_are_read_as_in_a_file_and_splits_are_kept(model, tmp_path):
    records = RECORDS[model]
    expected = examples(model, write(tmp_path / "mine.jsonl", records), "valid")
    for data in (records, iter(records), pyarrow.Table.from_pylist(records)):
        assert examples(model, save_examples(data), "valid") == expected
    folder = save_examples({"train": records[20:], "validation": records[:20]})
    found = [[*one.values()] for one in examples(model, folder, "valid")]
    assert found == [[*one.values()] for one in records[:20]]


def test_texts_are_records_of_one_column():
    texts = [record["text"] for record in RECORDS["lm"]]
    as_records = examples("lm", save_examples(RECORDS["lm"]), "train")
    assert examples("lm", save_examples(np.array(texts)), "train") == as_records


def test_lists_of_messages_are_records_of_chats():
    chats = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "No."}]
        for n in range(3)
    ]
    expected = save_examples({"messages": chat} for chat in chats)
    assert save_examples(chats) == save_examples(map(np.array, chats)) == expected


def test_cells_of_other_types_become_plain_values():
    row = {"a": "é".encode(), "b": np.int64(3), "c": float("nan"), 4: datetime.date(2020, 1, 2)}
    saved = json.loads(save_examples([row]).read_bytes())
    assert saved == {"a": "é", "b": 3, "c": None, "4": "2020-01-02"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("my.txt", "goes in config.data.path"),
        ({"train": {"text": ["a"]}}, "a list of texts or records"),
        ({"text": ["a"]}, "keys are splits"),
        ({"train": ["a"], "vlaid": ["b"]}, "keys are splits"),
        ([("Hund", "dog")], "no text, dict or list of messages"),
        ([["Hund", "dog"]], "no text, dict or list of messages"),
        (["a", None], "no text, dict or list of messages"),
    ],
)
def test_what_could_be_misread_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        save_examples(data)


def test_a_run_on_records_resumes_reports_its_lines_and_outlives_its_tracker(
    quick, quick_run, tmp_path, capsys
):
    lines = []

    def tracker(line):
        lines.append(dict(line))
        line.clear()
        raise ConnectionError("no network")

    config = quick(
        **{"data.path": "", "data.format": "csv", "data.layout": "flat", "max_steps": 20}
    )
    before = flatten(config)
    train(config, tmp_path, data=RECORDS["adm"], on_metrics=tracker)
    assert flatten(config) == before
    assert capsys.readouterr().err.count("ConnectionError: no network") == 1

    config.max_steps = None
    with pytest.raises(UserError, match="data is not what the run"):
        train(config, tmp_path, data=RECORDS["adm"][1:])
    run = train(config, tmp_path, data=RECORDS["adm"], on_metrics=lines.append)
    assert run.results == quick_run.results
    assert run.config.data.layout == "auto"
    assert lines == read_log(tmp_path)
