import csv
import json

import hypothesis
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from adv_core import UserError, load_config
from adv_lm.data.store import Store
from adv_lm.language.data.chat_batches import ChatBatches, ChatWindows, cut_windows
from adv_lm.language.data.chat_corpus import ChatCorpus
from adv_lm.language.data.chats import as_chat
from adv_lm.language.data.sources import load_text, read_input_chats
from adv_lm.tokenizers.chat_template import EncodedChat

PAIRS = [(f'Say "{n // 3}",\n\nnow', f"It is {n}, señor.") for n in range(180)]


def turns(prompt, answer, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, x, strict=True)) for x in zip(roles, (prompt, answer), strict=True)]


FORMS = {
    "messages": lambda p, a: {"id": 1, "messages": turns(p, a)},
    "sharegpt": lambda p, a: {"conversations": turns(p, a, ("from", "value"), ("human", "gpt"))},
    "parts": lambda p, a: {"messages": turns(*([{"type": "text", "text": x}] for x in (p, a)))},
    "response": lambda p, a: {"Prompt": p, "Response": a},
    "completion": lambda p, a: {"prompt": p, "completion": a},
    "lists": lambda p, a: {"prompt": turns(p, a)[:1], "completion": turns(p, a)[1:]},
    "alpaca": lambda p, a: {"instruction": p[:-5], "input": "now", "output": a},
    "dolly": lambda p, a: {"instruction": p[:-5], "context": "now", "response": a},
    "whole": lambda p, a: {"prompt": p, "response": turns(p, a)},
    "named": lambda p, a: {"text": p, "label": a},
}


def write(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=";")
            writer.writerows([["Exported today"], [], records[0]])
            for record in records:
                writer.writerow(json.dumps(x) if type(x) is list else x for x in record.values())
    else:
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def keys_for(path, **keys):
    data = load_config("lm").data
    data.update(path=str(path), **keys)
    return data


def load(path, records, **keys):
    return load_text(keys_for(write(path, records), **keys), None)


@pytest.mark.parametrize(
    ("form", "ending"),
    [(form, "jsonl") for form in FORMS]
    + [(form, x) for form in ("messages", "lists", "alpaca", "named") for x in ("csv", "parquet")],
)
def test_every_form_gives_the_same_chats_and_one_prompt_stays_in_one_split(form, ending, tmp_path):
    keys = {"prompt_column": "text", "response_column": "label"} if form == "named" else {}
    corpus = load(tmp_path / f"a.{ending}", [FORMS[form](*pair) for pair in PAIRS], **keys)
    splits = [list(corpus.chats(split)) for split in ("train", "valid", "test")]
    assert [len(chats) for chats in splits] == [162, 9, 9]
    found = [chat for chats in splits for chat in chats]
    assert sorted(found, key=repr) == sorted((turns(*pair) for pair in PAIRS), key=repr)
    assert sum(len({chat[0]["content"] for chat in chats}) for chats in splits) == 60
    clean = load(tmp_path / "clean.jsonl", [FORMS["messages"](*pair) for pair in PAIRS])
    assert corpus.fingerprint == clean.fingerprint


def test_the_tail_is_the_last_prompts(tmp_path):
    corpus = load(tmp_path / "a.jsonl", [FORMS["response"](*x) for x in PAIRS], hold_out="tail")
    found = [chat for split in ("train", "valid", "test") for chat in corpus.chats(split)]
    assert found == [turns(*pair) for pair in PAIRS]
    assert len(corpus.splits["test"]) == 9


def test_a_table_with_a_column_of_text_is_text_unless_the_keys_say_otherwise(tmp_path):
    records = [{"text": f"{p} {a}", "prompt": p, "response": a} for p, a in PAIRS]
    assert not isinstance(load(tmp_path / "a.jsonl", records), ChatCorpus)
    assert isinstance(load(tmp_path / "a.jsonl", records, prompt_column="prompt"), ChatCorpus)


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"prompt": "a", "response": " "}, {}, "record 2, has no answer"),
        ({"prompt": "", "response": "b"}, {}, "record 2, has no prompt"),
        ({"messages": turns("a", "b", roles=("user", "robot"))}, {}, "the role 'robot'"),
        ({"messages": turns("a", None)}, {}, "a turn that is not text"),
        ({"messages": turns([{"type": "image"}], "b")}, {}, "a turn that is not text"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, {}, "tool_calls"),
        ({"messages": turns("a", "")}, {}, "record 2, has no answer"),
        ({"messages": [x | {"weight": 0} for x in turns("a", "b")]}, {}, "a weight"),
        ({"prompt": "a", "response": "b", "history": [["c", "d"]]}, {}, "has history"),
        ({"messages": "Hello"}, {}, "no list of messages"),
        ({}, {"response_column": "reply"}, "no column"),
        ({}, {"prompt_column": "promt"}, "no column 'promt'. Its columns are 'prompt'"),
        ({}, {"tokenizer": "words"}, "need data.tokenizer=subwords"),
    ],
)
def test_a_record_that_is_no_chat_is_refused_by_its_number(record, keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path / "a.jsonl", [{"prompt": "a", "response": "b"}, record], **keys)


@pytest.mark.parametrize("answer", ['[{"from": "Paris", "to": "Rome"}]', '[{"role": "user"}]'])
def test_an_answer_in_json_is_text_unless_it_is_messages(answer):
    assert as_chat({"prompt": "a", "response": answer}, keys_for(""), "") == turns("a", answer)
    with pytest.raises(UserError, match="the role 'robot'"):
        as_chat({"prompt": '[{"role": "robot", "content": "a"}]'}, keys_for(""), "")


def test_messages_and_a_bare_prompt_do_not_depend_on_the_columns_names():
    data = keys_for("", prompt_column="story", response_column="prompt")
    chat = as_chat({"story": "a"}, data, "", needs_answers=False)
    assert chat == turns("a", "")[:1]
    assert as_chat(chat, data, "", needs_answers=False) == chat
    assert as_chat("a", data, "", needs_answers=False) == chat


def test_a_named_answer_replaces_the_last_and_an_unread_column_is_named(tmp_path, capsys):
    records = [{"messages": turns(p, "old"), "better": a, "passage": "x"} for p, a in PAIRS]
    corpus = load(tmp_path / "a.jsonl", records, response_column="better")
    assert next(corpus.chats("train")) == turns(*PAIRS[0])
    assert "Not read: 'passage'" in capsys.readouterr().err


def test_a_blank_prompt_keeps_its_place_and_plain_text_has_no_columns(tmp_path):
    path = write(tmp_path / "a.csv", [{"id": n, "prompt": x} for n, x in enumerate(["a", "", "b"])])
    chats = read_input_chats(path, keys_for(""), True, False)
    assert [chat[0]["content"] for chat in chats] == ["a", "", "b"]
    (tmp_path / "a.txt").write_text("One line.\n")
    with pytest.raises(UserError, match="is plain text"):
        load_text(keys_for(tmp_path / "a.txt", prompt_column="q"), None)


def test_an_input_may_have_the_usual_columns_in_place_of_the_runs(tmp_path):
    data = keys_for("", prompt_column="mr", response_column="ref")
    for record in ({"mr": "a"}, {"prompt": "a"}, {"messages": turns("a", "")[:1]}):
        path = write(tmp_path / "a.jsonl", [record])
        assert list(read_input_chats(path, data, True, False)) == [turns("a", "")[:1]]
    assert read_input_chats(write(path, [{"text": "a"}]), data, True, False) is None
    with pytest.raises(UserError, match="no column 'mr'"):
        list(read_input_chats(write(path, [{"question": "a"}]), data, True, False))


@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=30),
    st.sampled_from([None, 20, 64]),
    st.booleans(),
)
def test_an_epoch_scores_every_answer_token_once_after_its_own_context(sizes, limit, is_packed):
    chats = []
    for number, (prompt, answer) in enumerate(sizes, start=1):
        ids = np.concatenate([[1, 2, 3], 100 * number + np.arange(prompt + answer + 1)])
        chats.append(EncodedChat(ids, np.repeat([False, True, False], [3 + prompt, answer, 1])))
    windows = Store.of([x.tolist() for chat in chats for x in cut_windows(chat, limit)])
    batches = ChatBatches(ChatWindows.of(windows, []), 2, 16, limit, is_packed, seed=0)

    seen = []
    for step in range(batches.first_step(1), batches.first_step(2)):
        window = batches.batch_at(step).rows
        for number in range(len(window["inputs"])):
            row = {name: values[number] for name, values in window.items()}
            assert len(row["inputs"]) <= (limit or 128)
            assert row["weights"][row["scored"]].sum() == row["weights"].sum()
            for place in np.flatnonzero(row["weights"]):
                is_seen = np.isin(row["segments"], [0, row["segments"][place]]) | (not is_packed)
                read = [*row["inputs"][: place + 1][is_seen[: place + 1]], row["targets"][place]]
                chat = chats[read[-1] // 100 - 1].ids.tolist()
                before = chat[: chat.index(read[-1]) + 1]
                assert read == before[-len(read) :]
                assert len(read) >= min(len(before), (limit or 1000) // 2)
                seen.append(read[-1])
    assert sorted(seen) == np.concatenate([x.ids[x.is_answer] for x in chats]).tolist()
