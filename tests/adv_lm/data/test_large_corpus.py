"""A corpus in many small shards stands for a large one."""

import json
import multiprocessing
import random
import shutil
import warnings

import jax
import numpy as np
import pytest

from adv_core import UserError, load_config
from adv_core.data import cache, folders, shards
from adv_core.data.splits import Share
from adv_core.data.text import SPLITS
from adv_lm.data import records, store
from adv_lm.data.store import Store
from adv_lm.language.data import held_out
from adv_lm.language.data.sources import load_text
from adv_lm.nmt.data.sources import load_pairs
from adv_lm.tokenizers.chat_template import PLAIN, ChatTemplate
from tests.support import sentences

pytestmark = pytest.mark.usefixtures("empty_cache")

TEXTS = [f"{n % 150} {text}" for n, text in enumerate(sentences(150) * 2)]  # each has a copy
GAPS = random.Random(0).choices(["\n", "\n\n", "\n\n<|endoftext|>\n\n", " <|endoftext|> "], k=300)


def json_lines(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


FILES = {
    "long.txt": "\n".join(TEXTS),
    "marked.txt": "".join(map(str.__add__, TEXTS, GAPS)),
    "records.jsonl": json_lines(text=[text.replace(" the ", "\n") for text in TEXTS]),
    "chats.jsonl": json_lines(prompt=TEXTS, response=TEXTS[::-1]),
    "pairs.jsonl": json_lines(de=TEXTS, en=TEXTS[::-1]),
}
CASES = [(name, "subwords") for name in FILES] + [("long.txt", "words"), ("marked.txt", "words")]


def keys_for(path, config="lm", **changes):
    data = load_config(config).data
    data.update(path=str(path), **changes)
    return data


def prepared(path, tokenizer="subwords"):
    """All that is stored of a corpus, as lists."""
    if path.name.startswith("pairs"):
        pairs = load_pairs(keys_for(path, "nmt"), None)
        sides = pairs.encode("train", pairs.learn_subwords(320, False)).sides.values()
        return pairs.fingerprint, pairs.notes, [[ids.tolist() for ids in x] for x in sides]
    data = keys_for(path, tokenizer=tokenizer)
    text = load_text(data, None)
    fitted = text.fit_tokenizer(data).for_corpus(text.has_records)
    if path.name.startswith("chats"):
        windows = text.windows(
            "train", ChatTemplate(PLAIN, {"eos_token": "<|endoftext|>"}, fitted), 9
        )
        arrays = [windows.inputs.values, windows.targets.values, windows.inputs.ends, *windows[2:]]
    else:
        stream = text.stream("train", fitted)
        arrays = [stream[:], stream.ends, stream.counts(len(fitted))]
    return text.fingerprint, text.notes, [np.asarray(x).tolist() for x in arrays]


def use_small_shards(monkeypatch, has_workers=False):
    monkeypatch.setattr(shards, "SHARD_SIZE", 1500)
    monkeypatch.setattr(store, "BLOCK", 512)
    monkeypatch.setattr("adv_core.data.splits._SORTED_AT_ONCE", 50)
    if not has_workers:  # as in a process that may have no children
        monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)


@pytest.mark.parametrize("has_workers", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "tokenizer"), CASES)
def test_shards_give_the_same_store(name, tokenizer, has_workers, tmp_path, monkeypatch):
    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    whole = prepared(tmp_path / name, tokenizer)
    shutil.rmtree(cache.cache_folder())
    use_small_shards(monkeypatch, has_workers)
    jax.numpy.zeros(1).block_until_ready()
    with warnings.catch_warnings(record=True) as warned:  # JAX warns of a fork
        assert prepared(tmp_path / name, tokenizer) == whole
    assert not [one for one in warned if "fork" in str(one.message)]


@pytest.mark.parametrize("name", ["records.jsonl", "chats.jsonl", "pairs.jsonl"])
def test_a_folder_of_shards_and_a_glob_are_read_as_one_file(name, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    folder, lines = tmp_path / name.removesuffix(".jsonl"), FILES[name].splitlines(keepends=True)
    folder.mkdir()
    for n in range(3):
        (folder / f"{folder.name}-{n:05}-of-00003.jsonl").write_text(
            "".join(lines[100 * n :][:100])
        )
    assert prepared(folder) == prepared(tmp_path / name)
    (folder / "other.jsonl").write_text("{}")
    assert prepared(folder / f"{folder.name}-*") == prepared(tmp_path / name)
    with pytest.raises(UserError, match="no file or folder that matches"):
        prepared(folder / f"{folder.name}-*.csv")


def test_a_glob_of_source_files_brings_their_targets(tmp_path):
    for n in range(3):
        (tmp_path / f"part{n}.de").write_text("\n".join(TEXTS[50 * n :][:50]), encoding="utf-8")
        (tmp_path / f"part{n}.en").write_text("\n".join(map(str, range(50 * n, 50 * n + 50))))
    pairs = load_pairs(keys_for(tmp_path / "part*.de", "nmt"), None)
    found = {pair for split in SPLITS for pair in pairs.read(split)}
    assert found == {(text, str(n)) for n, text in enumerate(TEXTS[:150])}
    assert list(pairs.sample(50)) == list(pairs.read("train"))[::3]
    (tmp_path / "part1.en").unlink()
    with pytest.raises(UserError, match=r"part1\.de has no file in the other language"):
        load_pairs(keys_for(tmp_path / "part*", "nmt"), None)


def test_a_glob_takes_in_only_the_folders_that_it_matches(tmp_path):
    assert folders.takes_in(tmp_path / "part*", tmp_path / "part9" / "export")
    assert not folders.takes_in(tmp_path / "*.txt", tmp_path / "export")


def test_an_error_in_a_later_shard_names_the_files_own_line(tmp_path, monkeypatch):
    (tmp_path / "records.jsonl").write_text(FILES["records.jsonl"] + "{oops\n")
    use_small_shards(monkeypatch)
    with pytest.raises(UserError, match="from line 301,"):
        prepared(tmp_path / "records.jsonl")


@pytest.mark.parametrize("rule", ["blocks", "tail"])
@pytest.mark.parametrize("name", ["long.txt", "records.jsonl"])
def test_held_out_text_has_a_cap(name, rule, tmp_path, monkeypatch):
    texts = [f"{n:04} {text}" for n, text in enumerate(sentences(1000))]  # 5% is 2,200 bytes
    content = "\n".join(texts) if name == "long.txt" else json_lines(text=texts)
    (tmp_path / name).write_text(content, encoding="utf-8")
    monkeypatch.setitem(held_out._LIMIT, "bytes", 600)
    text = load_text(keys_for(tmp_path / name, hold_out=rule), None)
    sizes = [len(text.splits[split].values) for split in SPLITS]
    assert sizes[1:] == pytest.approx([600, 600], abs=60)
    assert sum(sizes) == sum(len(one.encode()) + 1 for one in texts)


def test_among_many_records_the_held_out_ones_come_from_all_over_with_their_copies(monkeypatch):
    monkeypatch.setattr(records, "_MAX_CANDIDATES", 100)
    monkeypatch.setattr(store, "BLOCK", 64)
    keys = np.tile(np.random.default_rng(0).integers(-(2**62), 2**62, 1000), 2)
    drawn = records.draw_sample(Store.of([[0]] * 2000), keys, SPLITS[1:], Share(0.3), 1)
    assert not set(drawn["valid"]) & set(drawn["test"])
    for rows in drawn.values():
        assert rows[30:].tolist() == (rows[:30] + 1000).tolist()
        assert set(rows[:30] // 250) == {0, 1, 2, 3}
