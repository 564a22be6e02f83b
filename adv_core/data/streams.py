"""A file's bytes: standard input, decompression, and what a binary file is called."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from adv_core.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_EXPANSION = 200  # unpacked bytes for each packed one; text has 3 to 10
MAX_UNPACKED_BYTES = 2**30  # of what is held whole, such as a workbook

_FREE_BYTES = 2**24  # so much may unpack from anything
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Large dumps are often packed with --long=31, a window that the library refuses by default.
    ".zst": functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_UNPACK, _EXPORT = "Unpack it first.", "Save its text as plain text, CSV or JSON Lines."
_SIGNATURES = {
    rb"\x1f\x8b": ("gzip data", "Unpack it, or give it as a file whose name ends in .gz."),
    rb"BZh\d1AY&SY": ("bzip2 data", "Unpack it, or give it as a file whose name ends in .bz2."),
    rb"\xfd7zXZ\0": ("xz data", "Unpack it, or give it as a file whose name ends in .xz."),
    rb"PAR1\x15": ("a Parquet file", "Give it as data.path or --input, named *.parquet."),
    rb"PK\x03\x04.*xl/": ("an Excel workbook", "Give it as data.path or --input, named *.xlsx."),
    rb"PK\x03\x04.*(word/|ppt/|\[Content_Types|opendocument)": ("an office document", _EXPORT),
    rb"PK\x03\x04": ("a zip archive", _UNPACK),
    rb".{257}ustar(\0|  \0)": ("a tar archive", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("Zstandard data", "Give it as a file whose name ends in .zst."),
    rb"7z\xbc\xaf|Rar!\x1a": ("a 7z or RAR archive", _UNPACK),
    rb"\xd0\xcf\x11\xe0": ("an old or encrypted Excel or Word file", _EXPORT),
    rb"%PDF-\d": ("a PDF file", _EXPORT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{,64}\0": ("an image", _EXPORT),
    rb"SQLite format 3\0": ("an SQLite database", _EXPORT),
    rb"ARROW1\0|\xff\xff\xff\xff": ("an Arrow file", _EXPORT),
    rb"\x93NUMPY": ("a NumPy array", _EXPORT),
    rb"\x80[\x02-\x05][\x95\]}(c]": ("a pickle", _EXPORT),
}


def unpacked_name(path: Path) -> str:
    """A file's name in lower case, without the ending of its compression.

    >>> unpacked_name(Path("data/Train.CSV.xz"))
    'train.csv'
    """
    return (path.stem if path.suffix.lower() in _DECOMPRESSORS else path.name).lower()


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """Opens a file or `-` (standard input), and decompresses it if its name says so."""
    try:
        with _open(path) as file:
            if decompress := _DECOMPRESSORS.get(path.suffix.lower()):
                # The first buffer is large enough to show a bomb before any of it is parsed.
                with io.BufferedReader(_Unpacked(decompress, file, path), 2 * _FREE_BYTES) as whole:
                    yield whole
            else:
                yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def _open(path: Path) -> io.BufferedReader:
    if str(path) == "-":
        return open(sys.stdin.fileno(), "rb", closefd=False)
    return path.expanduser().open("rb")


@contextlib.contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Like `open_bytes`, for a format with its index at the end. A stream is held in memory."""
    with open_bytes(path) as file:
        if file.seekable():
            yield file
            return
        copy = io.BytesIO()
        while block := file.read(2**20):
            copy.write(block)
            check_unpacked_size(copy.tell(), path)
        copy.seek(0)
        yield copy


def check_unpacked_size(size: int, name: object) -> None:
    """Refuses what is too large to hold whole."""
    if size > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{name} unpacks to over {MAX_UNPACKED_BYTES:,} bytes, which is the limit. Save it as "
            "CSV or JSON Lines."
        )


def check_expansion(packed: int, unpacked: int, path: Path, cure: str) -> None:
    """Refuses a decompression bomb."""
    if unpacked > max(_FREE_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which is the limit. {cure}"
        )


class _Unpacked(io.RawIOBase):
    """A compressed file's content, refused as soon as it has grown out of proportion."""

    def __init__(
        self, decompress: Callable[[IO[bytes]], Any], packed: IO[bytes], path: Path
    ) -> None:
        self._content, self._packed, self._path = decompress(packed), packed, path
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        self._size += count
        if self._packed.seekable():
            check_expansion(self._packed.tell(), self._size, self._path, _UNPACK)
        return count


def refuse_known_binary(head: bytes, path: Path) -> None:
    """Refuses a file that was to be text, if its first bytes are those of a binary format."""
    for signature, (kind, cure) in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise UserError(f"{path} is {kind}, not text. {cure}")
