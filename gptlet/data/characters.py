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
from contextlib import contextmanager
from typing import Any, TextIO

from gptlet.data.sources import Source
from gptlet.errors import Error, brief
from gptlet.files import cache_folder, require_room

CHUNK = 2**20
BYTE_ORDER_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
SIGNATURES = {
    rb"%PDF-": "a PDF",
    rb"{\\rtf": "an RTF document",
    rb"PK\x03\x04": "a zip archive or an Office document (.docx, .xlsx, .epub)",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8[79]a": "a GIF image",
    rb"(?s).{257}ustar[ \x00]{2}": "a tar archive",
}
# What people's editors and spreadsheets have saved, the commonest first.
LEGACY = [
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949", "big5", "cp1250", "cp1254", "cp1253", "cp1256"),
    *("cp1255", "cp1257", "cp874", "euc_jp", "koi8_r", "iso8859_2", "iso8859_5", "mac_roman", "cp850"),
]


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


def find_encoding(source: Source, given: str | None) -> tuple[str, str | None]:
    """The encoding and, if it is a guess, a word to judge it by."""
    with open_bytes(source) as file:
        head = file.read(CHUNK)
        for mark, encoding in BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding, None
        wide = _wide_encoding(head[:4096], given)
        _refuse_binary(source, head[:4096], wide)
        if given or wide:
            return given or wide, None if given else head[:40].decode(wide, "replace").strip()

        # ASCII settles nothing, and the first byte past it can come gigabytes in.
        evidence = b""
        while head and len(evidence) < 2**16:
            if not head.isascii():
                head += file.readline(2**16)
                evidence += b"\n".join(line for line in head.splitlines() if not line.isascii()) + b"\n"
            head = file.read(CHUNK)
    evidence = evidence[: 2**16]
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(evidence)
    damaged = len(re.findall("[\udc80-\udcff]+", text))
    # Other encodings rarely form valid UTF-8 by chance, so mostly valid means UTF-8 with damage.
    if len(re.findall("[^\x00-\x7f\udc80-\udcff]", text)) >= 2 * damaged - 1:
        return "utf-8", None
    encoding = _guess(source, evidence)
    word = re.search(r"\S{0,12}[^\x00-\x7f]\S{0,12}", evidence.decode(encoding, "replace"))
    return encoding, word[0] if word else ""


def _wide_encoding(head: bytes, given: str | None) -> str:
    """UTF-16 with no byte-order mark gives itself away: a space or a newline is half zeros."""
    if given:
        try:
            return given if len(" ".encode(given)) > 1 else ""
        except LookupError:
            raise Error(f"--encoding {given} is unknown. Try utf-8, cp1252 or latin-1.") from None
    for encoding in ("utf-16-le", "utf-16-be") if b"\0" in head else ():
        text = head.decode(encoding, "ignore")
        if sum(map(text.count, " \n")) > len(text) / 100 and not re.search("[\x00-\x08]", text):
            return encoding
    return ""


def _refuse_binary(source: Source, head: bytes, wide: str) -> None:
    kind = next((name for start, name in SIGNATURES.items() if re.match(start, head)), None)
    controls = len(re.findall(rb"[\x00-\x06\x0e-\x19]", head))
    if not kind and not wide and controls > 1 + len(head) / 100:
        kind = f"binary data ({mimetypes.guess_type(source.path.name)[0] or 'of an unknown type'})"
    if kind:
        way_out = "Save or unpack it as plain text first (or, if it is text, give its --encoding)."
        raise Unfit(f"{source.name} is {kind}, not text. {way_out}", "not text")


def _guess(source: Source, evidence: bytes) -> str:
    from charset_normalizer import from_bytes

    evidence = evidence[: evidence.rfind(b"\n")] if b"\n" in evidence else evidence
    matches = list(from_bytes(evidence, cp_isolation=LEGACY, threshold=0.5, preemptive_behaviour=False))
    if not matches:
        raise Error(f"{source.name} is not UTF-8, and its encoding is unclear. Name it with --encoding.")
    best = matches[0]
    # A few accents fit many encodings alike, and Windows-1252 is by far the likeliest. But its
    # Icelandic letters are more often Turkish, Czech or Baltic ones misread.
    for match in matches:
        about_as_good = match.coherence - match.chaos >= best.coherence - best.chaos - 0.15
        if about_as_good and "cp1252" in match.could_be_from_charset and not re.search("[ðýþ]", str(match)):
            return "cp1252"
    return min(best.could_be_from_charset, key=LEGACY.index)
