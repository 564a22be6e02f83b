"""Input past a stated limit."""

import zipfile

import pytest

from adv_core import UserError
from adv_core.data import corpora, text
from adv_docgan.data import collection
from adv_docgan.data.collection import Document


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 10)
    (tmp_path / "a.txt").write_text("123456789\n12345678901\n")
    with pytest.raises(UserError, match=r"Line 2 of .* over 10 characters"):
        list(text.read_lines(tmp_path / "a.txt"))


def test_a_document_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(collection, "MAX_DOCUMENT_LENGTH", 10)
    documents = [Document("1234567890", source="0"), Document("12345678901", source="1")]
    with pytest.raises(UserError, match="Document 1 has 11 characters"):
        collection.Collection.from_documents(documents, "any")


def test_an_archive_past_the_limit_is_refused_unread(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(corpora, "_MAX_MEMBER_BYTES", 10)
    with zipfile.ZipFile(tmp_path / "tides.zip", "w") as archive:
        archive.writestr("all.txt", "x" * 11)
    with pytest.raises(UserError, match=r"all\.txt in .* would unpack"):
        corpora.locate(corpora.Corpus("tides", {"all": "all.txt"}, ()), tmp_path)
    assert not list(empty_cache.glob("*/*"))


def test_a_long_text_comes_in_chunks_that_cut_no_word():
    words = [f"word{number}" for number in range(300_000)]
    chunks = list(text.chunks("\n".join(words)))
    assert len(chunks) == 4
    assert [word for chunk in chunks for word in chunk.split()] == words
