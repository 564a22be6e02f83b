import functools
import hashlib
import http.server
import shutil
import threading
import zipfile

import pytest

from adv_core import UserError
from adv_core.data.corpora import Corpus, Download, locate
from tests.support import snapshot

CORPUS = Corpus("poems", {"train": "poems.train", "test": "poems.test"}, downloads=())
CONTENTS = {"train": "one two\n", "test": "three\n"}

pytestmark = pytest.mark.usefixtures("empty_cache")


def read(files):
    return {part: path.read_text() for part, path in files.items()}


@pytest.fixture
def published(tmp_path):
    """A folder that holds the corpus as `poems/`."""
    (tmp_path / "site" / "poems").mkdir(parents=True)
    for part, name in CORPUS.files.items():
        (tmp_path / "site" / "poems" / name).write_text(CONTENTS[part])
    return tmp_path / "site"


@pytest.fixture
def server(published):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=published)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def served(server, published, *paths):
    address = f"http://127.0.0.1:{server.server_port}"
    downloads = [
        Download(
            path.split("/")[-1],
            f"{address}/{path}",
            hashlib.sha256((published / path).read_bytes()).hexdigest(),
        )
        for path in paths
    ]
    return CORPUS._replace(downloads=tuple(downloads))


def test_unpacked_files_are_found_in_the_data_folder_or_its_subfolder(published, monkeypatch):
    assert read(locate(CORPUS, published / "poems")) == CONTENTS
    monkeypatch.setenv("ADVTEXT_DATA", str(published))
    assert read(locate(CORPUS, None)) == CONTENTS


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_without_writing_to_the_data_folder(kind, published, tmp_path):
    shutil.make_archive(tmp_path / "data" / "poems-v1", kind, published)
    before = snapshot(tmp_path / "data")
    assert read(locate(CORPUS, tmp_path / "data")) == CONTENTS
    assert snapshot(tmp_path / "data") == before


def test_a_members_path_does_not_choose_where_it_lands(tmp_path, empty_cache):
    with zipfile.ZipFile(tmp_path / "poems.zip", "w") as archive:
        for part, name in CORPUS.files.items():
            archive.writestr(f"../../../{name}", CONTENTS[part])
    assert all(empty_cache in path.resolve().parents for path in locate(CORPUS, tmp_path).values())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "poems.zip"]


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "poems.zip").write_bytes(b"PK and no more")
    with pytest.raises(UserError, match=r"poems\.zip is damaged"):
        locate(CORPUS, tmp_path)


@pytest.mark.parametrize("paths", [["v1.zip"], ["poems/poems.train", "poems/poems.test"]])
def test_a_download_happens_once(paths, server, published, tmp_path):
    shutil.make_archive(published / "v1", "zip", published, "poems")
    corpus = served(server, published, *paths)
    assert read(locate(corpus, tmp_path / "data")) == CONTENTS
    shutil.rmtree(published)
    assert read(locate(corpus, tmp_path / "data")) == CONTENTS


@pytest.mark.parametrize("paths", [["v1.zip"], ["poems/poems.train", "poems/poems.test"]])
def test_damaged_downloads_and_unpacked_files_are_made_again(
    paths, server, published, tmp_path, empty_cache
):
    shutil.make_archive(published / "v1", "zip", published, "poems")
    corpus = served(server, published, *paths)
    locate(corpus, tmp_path / "data")
    for path in empty_cache.glob("*/*/[!.]*"):
        path.write_bytes(path.read_bytes()[:3])
    assert read(locate(corpus, tmp_path / "data")) == CONTENTS


def test_a_download_with_the_wrong_checksum_is_not_kept(server, published, tmp_path, empty_cache):
    corpus = served(server, published, "poems/poems.train", "poems/poems.test")
    (published / "poems" / "poems.train").write_text("one t")
    with pytest.raises(UserError, match="checksum was wrong"):
        locate(corpus, tmp_path / "data")
    assert not any(snapshot(empty_cache).values())


def test_a_cut_download_is_not_kept_and_the_next_try_succeeds(
    server, published, tmp_path, empty_cache, monkeypatch
):
    def cut(handler, source, connection):
        connection.write(source.read(3))

    corpus = served(server, published, "poems/poems.train", "poems/poems.test")
    with monkeypatch.context() as patch:
        patch.setattr(http.server.SimpleHTTPRequestHandler, "copyfile", cut)
        with pytest.raises(UserError, match="the download failed"):
            locate(corpus, tmp_path / "data")
    assert not any(snapshot(empty_cache).values())
    assert read(locate(corpus, tmp_path / "data")) == CONTENTS


def test_offline_the_error_says_which_file_to_put_where(server, published, tmp_path):
    corpus = served(server, published, "poems/poems.train", "poems/poems.test")
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError) as error:
        locate(corpus, tmp_path / "data")
    assert f"in {tmp_path / 'data' / 'poems'}" in str(error.value)
    assert f"poems.test  from {corpus.downloads[1].url}" in str(error.value)
