"""Finding a named corpus's files: in the data folder, in an archive there, or by download."""

import dataclasses
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.storage import cache_folder, digest, replacing

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_LARGEST_MEMBER = 8 << 30  # bytes; WMT14's largest is under a tenth of that


@dataclasses.dataclass(frozen=True)
class Download:
    """One published file, or an archive of them."""

    name: str
    url: str
    sha256: str | None  # None if none is published; then only the counts check it


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Where a named corpus comes from.

    Attributes:
      folder: its folder in the data folder, and the start of the name of an archive of it.
      files: the name of the file for each part.
      downloads: what to fetch when the files are nowhere to be found.
      unpacked: where the parts lie once the published archives are unpacked, if elsewhere.
    """

    folder: str
    files: dict[str, str]
    downloads: tuple[Download, ...]
    unpacked: dict[str, str] = dataclasses.field(default_factory=dict)


def data_folder(data_dir: Path | None) -> Path:
    """The folder of named corpora: the one given, `$ADVTEXT_DATA`, or where downloads go."""
    return Path(data_dir or os.environ.get("ADVTEXT_DATA") or cache_folder() / "data").expanduser()


def locate(corpus: Corpus, data_dir: Path | None) -> dict[str, Path]:
    """The file for each part of the corpus. The data folder is only read; the cache is written."""
    given, downloaded = data_folder(data_dir), cache_folder() / "data" / corpus.folder
    for folder in (given / corpus.folder, given, downloaded):
        if files := _find(corpus, folder):
            return files
    for download in corpus.downloads:
        _fetch(download, downloaded, corpus, given)
    if files := _find(corpus, downloaded):
        return files
    raise UserError(f"The download in {downloaded} lacks {', '.join(corpus.files.values())}.")


def _find(corpus: Corpus, folder: Path) -> dict[str, Path] | None:
    if files := _unpacked(corpus, folder):
        return files
    published = {download.name for download in corpus.downloads}
    archives = [
        path
        for path in sorted(folder.glob("*"))
        if path.name.startswith(corpus.folder) or path.name in published
        if path.name.endswith(_ARCHIVE_SUFFIXES)
    ]
    target = cache_folder() / "unpacked" / digest(archives)
    for archive in archives:
        if not _unpacked(corpus, target):
            _unpack(archive, set(corpus.files.values()), target)
    return _unpacked(corpus, target)


def _unpacked(corpus: Corpus, folder: Path) -> dict[str, Path] | None:
    for names in filter(None, (corpus.files, corpus.unpacked)):
        if all((folder / name).exists() for name in names.values()):
            return {part: folder / name for part, name in names.items()}
    return None


def _unpack(archive: Path, wanted: set[str], target: Path) -> None:
    """Copies out the wanted files by their bare names, so that no member can choose its path."""
    try:
        for member, size, source in _members(archive):
            if (name := PurePosixPath(member).name) in wanted:
                if size > _LARGEST_MEMBER:
                    raise UserError(
                        f"{member} in {archive} would unpack to {size / 2**30:,.0f} GiB, and the "
                        f"limit is {_LARGEST_MEMBER >> 30}. That is not the published file."
                    )
                with replacing(target / name) as draft, draft.open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error):
        raise UserError(f"{archive} is damaged or cut short. Replace it or remove it.") from None


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for name in zipped.namelist():
                with zipped.open(name) as source:
                    yield name, zipped.getinfo(name).file_size, source
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (stream := tar.extractfile(member)):
                    yield member.name, member.size, stream


def _fetch(download: Download, folder: Path, corpus: Corpus, given: Path) -> None:
    import pooch  # slow to import, and seldom needed

    say(f"Downloading {download.url}")
    pooch.get_logger().setLevel("WARNING")
    known_hash = download.sha256 and f"sha256:{download.sha256}"
    try:
        pooch.retrieve(download.url, known_hash, download.name, folder)
    except (OSError, ValueError) as error:
        cause = "the download failed" if isinstance(error, OSError) else "its checksum was wrong"
        wanted = "".join(f"\n  {item.name}  from {item.url}" for item in corpus.downloads)
        raise UserError(
            f"{download.name} is not in the data folder, and {cause}. Put this in "
            f"{given / corpus.folder}, or name another data folder with --data_dir:{wanted}"
        ) from error
