import os
import stat

import pytest

from adv_core import UserError, load_config
from adv_core.data import cache, tfds
from adv_core.data.cache import cache_folder, cached, private_folder, temporary_cache
from adv_core.data.corpora import Corpus
from adv_docgan.data.sources import load_collection
from adv_lm.language.data.sources import load_text
from adv_lm.nmt.data.sources import load_pairs
from tests.support import sentences, snapshot

pytestmark = pytest.mark.usefixtures("empty_cache")

DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "removed": lambda path: path.unlink(),
}


def note(text="tide"):
    return lambda folder: (folder / "note").write_text(text)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_an_entry_is_built_once_for_each_content_and_setting(tmp_path):
    (one := tmp_path / "one").write_text("a")
    folder = cached("notes", [one], 1, note())
    assert cached("notes", [one.rename(tmp_path / "two")], 1, pytest.fail) == folder
    assert cached("notes", [tmp_path / "two"], 2, note()) != folder
    one.write_text("b")
    assert cached("notes", [one], 1, note()) != folder


@pytest.mark.parametrize("name", ["note", ".checksums.json", ".notes.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_once_and_left_to_its_readers(damage, name):
    old = cached("notes", [], None, note())
    DAMAGE[damage](old / name)
    before = snapshot(old)
    new = cached("notes", [], None, note())
    assert (new / "note").read_text() == "tide"
    assert cached("notes", [], None, pytest.fail) == new
    assert snapshot(old) == before


def test_the_loser_of_a_race_takes_the_winners_entry():
    def overtaken(folder):
        note("loser")(folder)
        cached("notes", [], None, note("winner"))

    folder = cached("notes", [], None, overtaken)
    assert (folder / "note").read_text() == "winner"
    assert list(folder.parent.iterdir()) == [folder]


def test_a_failed_build_leaves_nothing(empty_cache):
    with pytest.raises(ZeroDivisionError):
        cached("notes", [], None, lambda folder: note()(folder) / 0)
    assert not list(empty_cache.glob("*/*"))


def test_a_note_is_shown_once_in_each_process_that_uses_its_entry(capsys):
    cache.note("On another file.")
    for _ in range(2):
        cache._say_once.cache_clear()  # as in a new process
        capsys.readouterr()
        for _ in range(2):
            cached("notes", [], None, lambda _: cache.note("On this file."))
        assert capsys.readouterr().err == "On this file.\n"


def test_only_old_drafts_are_removed():
    old, recent = (private_folder("notes") / f".draft-{name}" for name in ("old", "recent"))
    for draft in (old, recent):
        draft.mkdir()
        note()(draft)
    os.utime(old, (0, 0))
    cached("notes", [], None, note())
    assert (old.exists(), recent.exists()) == (False, True)


@pytest.mark.parametrize(("content", "time"), [("other", 0), ("first", 1)])
def test_a_file_that_is_written_while_it_is_read_is_not_cached(
    content, time, tmp_path, empty_cache
):
    def write(content, time):
        (tmp_path / "a.txt").write_text(content)
        os.utime(tmp_path / "a.txt", (time, time))

    write("first", 0)
    with pytest.raises(UserError, match=r"a\.txt changed while"):
        cached("notes", [tmp_path / "a.txt"], None, lambda _: write(content, time))
    assert not list(empty_cache.glob("*/*"))


def test_a_new_cache_is_private(empty_cache):
    folder = cached("notes", [], None, note())
    assert [mode(path) for path in (empty_cache, folder.parent, folder)] == [0o700] * 3


@pytest.mark.parametrize(("is_named", "expected"), [(True, 0o755), (False, 0o700)])
def test_an_open_root_is_closed_unless_the_user_named_it(
    is_named, expected, empty_cache, monkeypatch
):
    (empty_cache / "notes").mkdir(parents=True)
    for path in (empty_cache, empty_cache / "notes"):
        path.chmod(0o755)
    if not is_named:
        monkeypatch.delenv("ADVTEXT_CACHE")
        monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(empty_cache))
    assert mode(private_folder("notes")) == 0o700
    assert mode(empty_cache) == expected


def test_a_cache_that_cannot_be_made_is_refused_with_the_cure(empty_cache):
    empty_cache.touch()
    with pytest.raises(UserError, match="Set ADVTEXT_CACHE"):
        cached("notes", [], None, note())


def test_a_temporary_cache_takes_one_kind_and_is_deleted(empty_cache):
    with temporary_cache("notes"):
        folder = cached("notes", [], None, note())
        assert cache_folder("downloads") == empty_cache / "downloads"
    assert not folder.exists()
    assert not empty_cache.exists()
    assert cache_folder("notes") == empty_cache / "notes"


def data(config, path):
    section = load_config(config).data
    section.path = str(path)
    return section


def tokens(path):
    return load_text(data("lm", path), None).fingerprint


def documents(path):
    collection = load_collection(data("adm", path), None)
    return collection.fingerprint, collection.sources


def subword_ids(path):
    pairs = load_pairs(data("nmt", path), None)
    subwords = pairs.learn_subwords(320, False)
    encoded = pairs.encode("train", subwords)
    targets = encoded.sides["target"]
    last_words = targets.values[targets.ends - 2]
    return list(pairs.read("test")), list(subwords), last_words.tolist()


def as_one_record(files):
    return {"train": [(files["all"].read_text("utf-8"),)]}


WHOLE = Corpus("whole", {"all": "text.txt"}, (), name="whole", read=as_one_record)


def prepared_records(path):
    return list(tfds.prepare(WHOLE, path.parent).as_data_source(split="train"))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("read", [tokens, documents, subword_ids, prepared_records])
def test_every_kind_of_entry_gives_the_same_data_after_damage(read, damage, tmp_path, empty_cache):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"{line}\t{line}\n" for line in sentences(60)), encoding="utf-8")
    expected = read(path)
    files = [file for file in empty_cache.rglob("[!.]*") if file.is_file()]
    assert files
    for file in files:
        DAMAGE[damage](file)
    assert read(path) == expected
