"""From a file's bytes to its characters, however it was packed and saved."""

import codecs
import functools
import io
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TextIO

from xopen import xopen

from gptlet.errors import Error, brief
from gptlet.files import cache_folder, foreign_word, require_room
from gptlet.text.sources import Source

CHUNK = 2**20
SAMPLE = 2**16  # bytes
WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")  # chardet's names for files that begin with a byte-order mark


class UnusableFile(Error):
    """A file with no text for us. In a folder it is skipped, and counted under `why`."""

    def __init__(self, message: str, why: str) -> None:
        super().__init__(message)
        self.why = why


@contextmanager
def _unpacked(file: IO[bytes]) -> Iterator[IO[bytes]]:
    # Given no name, xopen goes by the content. A browser may have unpacked a file that is still called .gz.
    nameless = io.BufferedReader(io.FileIO(file.fileno(), closefd=False))
    with xopen(nameless, "rb", threads=0, format="zst" if file.name.endswith(".zst") else None) as stream:
        yield stream


@contextmanager
def open_text(source: Source, encoding: str) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline, and a damaged byte as U+FFFD."""
    with open(source.path, "rb") as file, _unpacked(file) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="replace", newline=None)


def find_encoding(source: Source, given: str | None) -> tuple[str, str | None]:
    """The encoding and, if it is a guess, a word to judge it by."""
    import chardet

    try:
        given_is_wide = len(" ".encode(given or "utf-8")) > 1
    except LookupError:
        raise Error(f"--encoding {given} is unknown. Try utf-8, cp1252 or latin-1.") from None
    status = source.path.stat()
    sample, is_utf8 = _read_through(source, (status.st_ino, status.st_size, status.st_ctime_ns))
    if b"\0" not in sample:
        sample = re.sub(rb"[\x07\x08\x1a-\x1f]", b"", sample)  # a log's colours do not make it binary
    found = chardet.detect(sample, compat_names=False, prefer_superset=True)
    encoding = found["encoding"]
    if encoding in WITH_MARK:
        return encoding, None
    if sample.startswith(rb"{\rtf"):  # ASCII, but nearly all of it markup
        raise _not_text(source, "application/rtf")
    if given and codecs.lookup(given).name in WITH_MARK[1:]:
        wide = codecs.lookup(given).name
        raise Error(
            f"{source.name} has no byte-order mark, which {wide} needs. Give --encoding {wide}-le or {wide}-be."
        )
    if given and (encoding or given_is_wide):
        return given, None
    if encoding is None:
        raise _not_text(source, found["mime_type"])
    if is_utf8 and not encoding.startswith(("utf-16", "utf-32")):  # ASCII in those is valid UTF-8 too, full of NULs
        return "utf-8", None
    return encoding, foreign_word(sample.decode(encoding, "replace"))


def is_binary(source: Source) -> bool:
    with suppress(Error):  # a damaged archive, which reading will report
        try:
            find_encoding(source, None)
        except UnusableFile:
            return True
    return False


@functools.lru_cache(maxsize=64)
def _read_through(source: Source, version: object) -> tuple[bytes, bool]:
    """Bytes to judge it by, and whether it is all UTF-8. The first byte that is not can come gigabytes in."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    not_utf8, byte_count, file_size = b"", 0, source.path.stat().st_size
    with open(source.path, "rb") as file, _unpacked(file) as stream:
        is_packed = not isinstance(getattr(stream, "raw", None), io.FileIO)
        try:
            head = piece = stream.read(SAMPLE)
            while piece and (is_packed or not not_utf8):  # an archive is read to its end, to find any damage
                try:
                    decoder.decode(b"" if not_utf8 else piece)
                except UnicodeDecodeError:
                    not_utf8 = piece + stream.read(SAMPLE)
                byte_count += len(piece)
                if is_packed and byte_count % 2**25 == 0:
                    projected = byte_count * file_size / os.lseek(file.fileno(), 0, os.SEEK_CUR)
                    require_room(cache_folder(), projected, f"{source.name}, unpacked,")
                piece = stream.read(SAMPLE)
        except Error:
            raise
        except Exception as error:  # each format's library has its own
            raise Error(f"{source.name} is cut short or damaged ({brief(error)}). Get a new copy.") from error
    if not_utf8 and not head.startswith(codecs.BOM_UTF8):
        return not_utf8, False
    return head, True


def _not_text(source: Source, media_type: str | None) -> UnusableFile:
    if media_type == "application/octet-stream":
        media_type = mimetypes.guess_type(source.path.name)[0]
    family, _, subtype = (media_type or "").partition("/")
    kind = f"binary data ({media_type or 'of an unknown type'})"
    if family == "image" or subtype in ("pdf", "rtf", "zip"):
        kind = f"a {subtype.upper()} {'image' if family == 'image' else 'document'}"
    way_out = "Save or unpack it as plain text first (or, if it is text, give its --encoding)."
    return UnusableFile(f"{source.name} is {kind}, not text. {way_out}", "not text")
