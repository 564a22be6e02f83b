"""Named corpora, and finding their files: in the data folder, in an archive there, or online."""

import contextlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from adv_core.data.cache import cache_folder, cached
from adv_core.display import say
from adv_core.errors import UserError

Rows = Mapping[str, Iterable[tuple[str, ...]]]  # each split's examples, as their fields
Members = Iterator[tuple[PurePosixPath, int, IO[bytes]]]  # each file's path, size and content

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_MAX_MEMBER_BYTES = 8 << 30  # WMT14's largest is under a tenth of that


class Download(NamedTuple):
    """One published file, or an archive of them."""

    name: str
    url: str
    sha256: str


class Corpus(NamedTuple):
    """A named corpus: where its parts come from, and how they are read."""

    folder: str  # in the data folder; also the start of the name of an archive of it
    files: dict[str, str]  # each part's file
    downloads: tuple[Download, ...]  # for when the files are nowhere to be found
    unpacked: Mapping[str, str] = {}  # where the published archives unpack them, if elsewhere
    name: str = ""  # its `data.name`, and its TFDS builder's
    credit: str = ""  # whose it is, and on what terms
    fields: tuple[str, ...] = ("text",)  # of an example
    read: Callable[[dict[str, Path]], Rows] = lambda files: {}  # from each part's file
    counts: Mapping[str, int] = {}  # a true copy's examples, by split; repacking keeps those


def check_count(copy: object, found: int, published: int, unit: str) -> None:
    """Refuses a copy of a corpus that has another size than the published one."""
    if found != published:
        raise UserError(
            f"{copy} has {found:,} {unit}, not {published:,}. Replace it with the published copy, "
            "or give it as data.path."
        )


def data_folder(data_dir: Path | None) -> Path:
    """The folder of named corpora: the one given, `$ADVTEXT_DATA`, or `data` in the cache."""
    return Path(data_dir or os.environ.get("ADVTEXT_DATA") or cache_folder("data")).expanduser()


def locate(corpus: Corpus, data_dir: Path | None, may_download: bool = True) -> dict[str, Path]:
    """The file for each part of the corpus. The data folder is only read; the cache is written."""
    given = data_folder(data_dir)
    for folder in (given / corpus.folder, given):
        files = _in_folder(corpus, folder) or _in_archives(corpus, folder.glob("*"))
        if files:
            return files
    downloaded = {d.name: _download(d, corpus, given, may_download) for d in corpus.downloads}
    if set(corpus.files.values()) <= set(downloaded):
        return {part: downloaded[name] for part, name in corpus.files.items()}
    files = _in_archives(corpus, downloaded.values())
    if not files:
        raise UserError(f"{corpus.folder}'s download lacks {', '.join(corpus.files.values())}.")
    return files


def _in_folder(corpus: Corpus, folder: Path) -> dict[str, Path] | None:
    for names in filter(None, (corpus.files, corpus.unpacked)):
        if all((folder / name).exists() for name in names.values()):
            return {part: folder / name for part, name in names.items()}
    return None


def _in_archives(corpus: Corpus, paths: Iterable[Path]) -> dict[str, Path] | None:
    """The corpus's files, unpacked into the cache from those paths that are archives of it."""
    published, wanted = {item.name for item in corpus.downloads}, set(corpus.files.values())
    archives = [
        path
        for path in sorted(paths, key=lambda path: path.name)
        if path.name.startswith(corpus.folder) or path.name in published
        if path.name.endswith(_ARCHIVE_SUFFIXES)
    ]
    if not archives:
        return None

    def unpack(folder: Path) -> None:
        for archive in archives:
            if not _in_folder(corpus, folder):
                _unpack(archive, wanted, folder)

    return _in_folder(corpus, cached("unpacked", archives, sorted(wanted), unpack))


def _unpack(archive: Path, wanted: set[str], target: Path) -> None:
    """Copies out the wanted files by their bare names, so that no member can choose its path."""
    with open_archive(archive) as members:
        for member, size, content in members:
            if member.name not in wanted:
                continue
            if size > _MAX_MEMBER_BYTES:
                limit = _MAX_MEMBER_BYTES >> 30
                raise UserError(f"{member} in {archive} would unpack to over {limit} GiB.")
            with (target / member.name).open("wb") as file:
                shutil.copyfileobj(content, file)


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Members]:
    """Yields the files of a zip or tar archive. Damage, whenever it shows, is a `UserError`."""
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                files = zipped.infolist()
                yield ((PurePosixPath(x.filename), x.file_size, zipped.open(x)) for x in files)
        else:
            with tarfile.open(path) as tar:
                opened = ((x, tar.extractfile(x)) for x in tar if x.isfile())
                yield ((PurePosixPath(x.name), x.size, file) for x, file in opened if file)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error):
        raise UserError(f"{path} is damaged or cut short. Replace it or remove it.") from None


def _download(download: Download, corpus: Corpus, given: Path, is_allowed: bool) -> Path:
    def fetch(folder: Path) -> None:
        if not is_allowed:
            raise UserError(f"{download.name} is not in the data folder.")
        import pooch  # slow to import, and seldom needed

        say(f"Downloading {download.url}")
        pooch.get_logger().setLevel("WARNING")
        try:
            pooch.retrieve(download.url, f"sha256:{download.sha256}", download.name, folder)
        except (OSError, ValueError) as error:
            failed = isinstance(error, OSError)
            cause = "the download failed" if failed else "its checksum was wrong"
            wanted = "".join(f"\n  {item.name}  from {item.url}" for item in corpus.downloads)
            raise UserError(
                f"{download.name} is not in the data folder, and {cause}. Put this in "
                f"{given / corpus.folder}, or name another data folder with --data_dir:{wanted}"
            ) from error

    return cached("downloads", [], (download.name, download.sha256), fetch) / download.name
