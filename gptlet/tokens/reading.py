"""Read a text file: decompress it, detect its encoding, and decode its bytes to characters."""

import codecs
import functools
import io
import mimetypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from xopen import xopen

from gptlet.errors import Error, brief
from gptlet.files import cache_folder, file_version, require_room
from gptlet.terminal import note, plural

CHUNK = 2**20  # characters that are read at once
PACKED = (".gz", ".bz2", ".xz", ".zst")
SAMPLE = 2**16  # bytes
WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")  # chardet's names for files that begin with a byte-order mark


class UnusableFile(Error):
    """Raised for a file that holds no text. `why` is the cause in a word or two."""

    def __init__(self, message: str, why: str) -> None:
        super().__init__(message)
        self.why = why


def read_file(path: Path, name: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """Yield a file's text in pieces. What the user should know about the reading is added to `notes`."""
    damaged = 0
    with open_text(path, find_encoding(path, name, encoding, notes)) as file:
        piece = file.read(CHUNK).lstrip("\ufeff")  # a byte-order mark is not text
        while piece:
            damaged += piece.count("\ufffd")
            yield piece
            piece = file.read(CHUNK)
    if damaged:
        notes.append(f"{plural(damaged, 'character')} in {name} became U+FFFD, as unreadable. Check its --encoding.")


def built_in_text() -> str:
    """Python's language reference, less its repeated paragraphs, which would make the validation loss too low."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def unpacked_name(path: Path) -> Path:
    """book.txt, for book.txt.gz."""
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, decompressed. The format is told by content, since a browser may have unpacked a .gz already."""
    with open(path, "rb") as file:
        nameless = io.BufferedReader(io.FileIO(file.fileno(), closefd=False))  # or xopen would go by the suffix
        with xopen(nameless, "rb", threads=0, format="zst" if path.suffix == ".zst" else None) as stream:
            yield stream


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file as text. Every kind of line end reads as a newline, and a damaged byte as U+FFFD."""
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="replace", newline=None)


def find_encoding(path: Path, name: str, given: str | None, notes: list[str]) -> str:
    """Return the encoding to read a file in, and add any guess to `notes`. Messages call the file `name`."""
    import chardet

    try:
        given_is_wide = len(" ".encode(given or "utf-8")) > 1
    except LookupError:
        raise Error(f"--encoding {given} is unknown. Try utf-8, cp1252 or latin-1.") from None
    sample, is_utf8 = _read_through(path, name, file_version(path))
    if b"\0" not in sample:
        sample = re.sub(rb"[\x07\x08\x1a-\x1f]", b"", sample)  # a log's colours do not make it binary
    found = chardet.detect(sample, compat_names=False, prefer_superset=True)
    encoding = found["encoding"]
    if encoding in WITH_MARK:
        return encoding
    if sample.startswith(rb"{\rtf"):  # ASCII, but nearly all of it markup
        raise UnusableFile(f"{name} is RTF, and not text. Save it as plain text.", "not text")
    if given and (wide := codecs.lookup(given).name) in ("utf-16", "utf-32"):
        raise Error(f"{name} has no byte-order mark, which {wide} needs. Give --encoding {wide}-le or {wide}-be.")
    if given and (encoding or given_is_wide):
        return given
    if encoding is None:
        kind = found["mime_type"]
        if kind in (None, "application/octet-stream"):
            kind = mimetypes.guess_type(path.name)[0] or "binary data"
        raise UnusableFile(f"{name} is {kind}, and not text. Save it as text, or give its --encoding.", "not text")
    if is_utf8 and not encoding.startswith(("utf-16", "utf-32")):  # ASCII in those is valid UTF-8 too, full of NULs
        return "utf-8"
    word = foreign_word(sample.decode(encoding, "replace"))
    notes.append(f"Guessed the encoding {encoding} for {name}, which gives {word!r}. If that is wrong, use --encoding.")
    return encoding


@functools.lru_cache(maxsize=64)
def _read_through(path: Path, name: str, version: object) -> tuple[bytes, bool]:
    """Read a whole file. Return a sample for chardet, and whether every byte of the file is valid UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    not_utf8, byte_count, file_size = b"", 0, path.stat().st_size
    try:
        with open_bytes(path) as stream:
            head = piece = stream.read(SAMPLE)
            while piece:  # to the end, so that damage to an archive is found now
                try:
                    decoder.decode(b"" if not_utf8 else piece)
                except UnicodeDecodeError:
                    not_utf8 = piece + stream.read(SAMPLE)
                byte_count += len(piece)
                if byte_count > file_size and byte_count % 2**25 == 0:
                    require_room(cache_folder(), byte_count, f"{name}, unpacked,")
                piece = stream.read(SAMPLE)
    except (Error, PermissionError):
        raise
    except Exception as error:  # each compression library has its own exceptions
        raise Error(f"{name} is cut short or damaged ({brief(error)}). Get a new copy.") from error
    if not_utf8 and not head.startswith(codecs.BOM_UTF8):
        return not_utf8, False
    return head, True


def decoded(data: bytes) -> str:
    """Decode the bytes of a config file or a prompt, in whatever encoding an editor or a shell saved them."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        import chardet

        encoding = chardet.detect(data, compat_names=False, prefer_superset=True)["encoding"] or "cp1252"
        text = data.decode(encoding, "replace")
        if encoding not in WITH_MARK:
            note(f"Guessed the encoding {encoding}, which gives {foreign_word(text)!r}. If that is wrong, use UTF-8.")
    return re.sub("\r\n?", "\n", text)


def foreign_word(text: str) -> str:
    """The first word that is not ASCII, from which a user can tell whether a guessed encoding is right."""
    word = re.search(r"\S{0,12}[^\x00-\x7f]\S{0,12}", text)
    return word[0] if word else text[:20].strip()
