"""From a file's bytes to its characters, however it was packed and saved."""

import bz2
import codecs
import gzip
import io
import lzma
import mimetypes
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from gptlet.data.sources import Source
from gptlet.errors import Error, brief
from gptlet.files import cache_folder, require_room

CHUNK = 2**20
HEAD = 2**13  # the bytes that tell text from other files


class Unfit(Error):
    """A file with no text for us. In a folder it is skipped."""

    def __init__(self, message: str, why: str) -> None:
        super().__init__(message)
        self.why = why


class _Unpacking(io.RawIOBase):
    """A compressed stream that stops early if it is going to outgrow the disk."""

    def __init__(self, source: Source, packed: io.BufferedReader, stream: Any) -> None:
        self.source, self.packed, self.stream, self.count = source, packed, stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            length = self.stream.readinto(buffer)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            name = self.source.name
            raise Error(f"{name} is cut short or damaged ({brief(error)}). Get a new copy.") from error
        self.count += length
        if self.count // 2**25 > (self.count - length) // 2**25:
            left = self.count * (self.source.path.stat().st_size / self.packed.tell() - 1)
            require_room(cache_folder(), left, f"{self.source.name}, unpacked,")
        return length


def _zstd(file: Any) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, compression="zstd")


UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": _zstd,
}


@contextmanager
def open_bytes(source: Source) -> Iterator[io.BufferedReader]:
    with open(source.path, "rb") as file:
        unpack = next((how for start, how in UNPACKERS.items() if re.match(start, file.peek(8))), None)
        yield io.BufferedReader(_Unpacking(source, file, unpack(file))) if unpack else file


@contextmanager
def open_text(source: Source, encoding: str) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline, and a damaged byte as U+FFFD."""
    with open_bytes(source) as file:
        yield io.TextIOWrapper(file, encoding, errors="replace", newline=None)


def _kind(head: bytes) -> tuple[str | None, str | None]:
    """chardet's verdict on a file's first bytes: its encoding, which is None for binary data, and its media type."""
    import chardet

    if head.startswith(rb"{\rtf"):  # ASCII, but nearly all of it markup
        return None, "application/rtf"
    # Terminal colours and the like do not make a text binary.
    head = head if b"\0" in head else re.sub(rb"[\x07\x08\x1a-\x1f]", b"", head)
    found = chardet.detect(head, compat_names=False, prefer_superset=True)
    return found["encoding"], found["mime_type"]


def is_binary(source: Source) -> bool:
    with suppress(Error), open_bytes(source) as file:
        return _kind(file.read(HEAD))[0] is None
    return False


def find_encoding(source: Source, given: str | None) -> tuple[str, str | None]:
    """The encoding and, if it is a guess, a word to judge it by."""
    try:
        given_is_wide = len(" ".encode(given or "utf-8")) > 1
    except LookupError:
        raise Error(f"--encoding {given} is unknown. Try utf-8, cp1252 or latin-1.") from None
    with open_bytes(source) as file:
        head = file.read(CHUNK)
        encoding, media_type = _kind(head[:HEAD])
        if encoding in ("utf-8-sig", "utf-16", "utf-32"):  # it has a byte-order mark
            return encoding, None
        if encoding is None and not given_is_wide:
            raise _not_text(source, media_type)
        if given:
            return given, None
        if encoding and encoding.startswith(("utf-16", "utf-32")):
            return encoding, head[:40].decode(encoding, "replace").strip()

        # ASCII settles nothing, and the first byte past it can come gigabytes in.
        evidence = b""
        while head and len(evidence) < 2**16:
            if not head.isascii():
                head += file.readline(2**16)
                evidence += b"\n".join(line for line in head.splitlines() if not line.isascii()) + b"\n"
            head = file.read(CHUNK)
    evidence = evidence[: 2**17]
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(evidence)
    damaged = len(re.findall("[\udc80-\udcff]+", text))
    # Other encodings rarely form valid UTF-8 by chance, so mostly valid means UTF-8 with damage.
    if len(re.findall("[^\x00-\x7f\udc80-\udcff]", text)) >= 2 * damaged - 1:
        return "utf-8", None
    encoding, _ = _kind(evidence)
    if not encoding:
        raise Error(f"{source.name} is not UTF-8, and its encoding is unclear. Name it with --encoding.")
    word = re.search(r"\S{0,12}[^\x00-\x7f]\S{0,12}", evidence.decode(encoding, "replace"))
    return encoding, word[0] if word else ""


def _not_text(source: Source, media_type: str | None) -> Unfit:
    if media_type == "application/octet-stream":
        media_type = mimetypes.guess_type(source.path.name)[0]
    family, _, subtype = (media_type or "").partition("/")
    kind = f"binary data ({media_type or 'of an unknown type'})"
    if family == "image" or subtype in ("pdf", "rtf"):
        kind = f"a {subtype.upper()} {'image' if family == 'image' else 'document'}"
    elif subtype == "zip" or "document" in subtype:
        kind = "a zip archive or an Office document (.docx, .xlsx, .epub)"
    way_out = "Save or unpack it as plain text first (or, if it is text, give its --encoding)."
    return Unfit(f"{source.name} is {kind}, not text. {way_out}", "not text")
