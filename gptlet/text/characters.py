"""From a file's bytes to its characters, however it was packed and saved."""

import codecs
import functools
import io
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TextIO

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


class _Unpacking(io.RawIOBase):
    """A compressed stream that names its file when it is damaged, and stops early if it would outgrow the disk."""

    def __init__(self, source: Source, packed: IO[bytes], stream: Any) -> None:
        self.source, self.packed, self.stream = source, packed, stream
        self.byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            length = self.stream.readinto(buffer)
        except Exception as error:  # each format's library has its own
            raise Error(f"{self.source.name} is cut short or damaged ({brief(error)}). Get a new copy.") from error
        before = self.byte_count
        self.byte_count += length
        if self.byte_count // 2**25 > before // 2**25:  # every 32 MB
            share_read = self.packed.tell() / self.source.path.stat().st_size
            still_to_come = self.byte_count / share_read - self.byte_count
            require_room(cache_folder(), still_to_come, f"{self.source.name}, unpacked,")
        return length


@contextmanager
def open_bytes(source: Source) -> Iterator[IO[bytes]]:
    # Given no name, xopen goes by the content. A browser may have unpacked a file that is still called .gz.
    with open(source.path, "rb") as named, open(os.dup(named.fileno()), "rb") as file:
        stream = xopen(file, "rb", threads=0, format="zst" if source.path.suffix == ".zst" else None)
        yield file if stream is file else io.BufferedReader(_Unpacking(source, file, stream))


@contextmanager
def open_text(source: Source, encoding: str) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline, and a damaged byte as U+FFFD."""
    with open_bytes(source) as file:
        yield io.TextIOWrapper(file, encoding, errors="replace", newline=None)


def find_encoding(source: Source, given: str | None) -> tuple[str, str | None]:
    """The encoding and, if it is a guess, a word to judge it by."""
    try:
        given_is_wide = len(" ".encode(given or "utf-8")) > 1
    except LookupError:
        raise Error(f"--encoding {given} is unknown. Try utf-8, cp1252 or latin-1.") from None
    status = source.path.stat()
    encoding, media_type, word = _detect(source, (status.st_ino, status.st_size, status.st_ctime_ns))
    if encoding in WITH_MARK:
        return encoding, None
    if given and (encoding or given_is_wide):
        return given, None
    if encoding is None:
        raise _not_text(source, media_type)
    return encoding, word


def is_binary(source: Source) -> bool:
    with suppress(Error):  # a damaged archive, which reading will report
        try:
            find_encoding(source, None)
        except UnusableFile:
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _detect(source: Source, version: object) -> tuple[str | None, str | None, str | None]:
    """The encoding, which is None for binary data, the media type, and a word of the text if chardet had to guess."""
    import chardet

    with open_bytes(source) as file:
        head = file.read(SAMPLE)
        not_utf8 = _first_not_utf8(head, file)
    if head.startswith(rb"{\rtf"):  # ASCII, but nearly all of it markup
        return None, "application/rtf", None
    sample = not_utf8 or head
    if b"\0" not in sample:
        sample = re.sub(rb"[\x07\x08\x1a-\x1f]", b"", sample)  # a log's colours do not make it binary
    found = chardet.detect(sample, compat_names=False, prefer_superset=True)
    encoding = found["encoding"]
    if encoding is None:
        return None, found["mime_type"], None
    if not_utf8 or encoding.startswith(("utf-16", "utf-32")):  # ASCII in those is valid UTF-8 too, full of NULs
        return encoding, None, foreign_word(sample.decode(encoding, "replace"))
    return "utf-8-sig" if encoding in WITH_MARK else "utf-8", None, None


def _first_not_utf8(head: bytes, rest: IO[bytes]) -> bytes:
    """The bytes around the first one that is not UTF-8, which can come gigabytes in. Empty if there is none."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    piece = head
    while piece and not head.startswith(codecs.BOM_UTF8):
        try:
            decoder.decode(piece)
        except UnicodeDecodeError:
            return piece + rest.read(SAMPLE)
        piece = rest.read(SAMPLE)
    return b""


def _not_text(source: Source, media_type: str | None) -> UnusableFile:
    if media_type == "application/octet-stream":
        media_type = mimetypes.guess_type(source.path.name)[0]
    family, _, subtype = (media_type or "").partition("/")
    if family == "image":
        kind = f"a {subtype.upper()} image"
    elif subtype in ("pdf", "rtf"):
        kind = f"a {subtype.upper()} document"
    elif subtype == "zip" or "document" in subtype:
        kind = "a zip archive or an Office document (.docx, .xlsx, .epub)"
    else:
        kind = f"binary data ({media_type or 'of an unknown type'})"
    way_out = "Save or unpack it as plain text first (or, if it is text, give its --encoding)."
    return UnusableFile(f"{source.name} is {kind}, not text. {way_out}", "not text")
