"""The exceptions that gptlet raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """A problem that the user can fix. The message names the cause and the way out."""


class NeedsToolbox(Error):
    """A flag, a text or a model that the trainer does not know. The script then hands its command to the toolbox."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def brief(error: BaseException) -> str:
    """The first line of a library's error, short enough to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


@contextmanager
def as_errors() -> Iterator[None]:
    """Turn a full disk, a lack of memory or a file that cannot be opened into a gptlet.Error."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else brief(error)
        raise Error(f"{cause}. Check the path, its permissions and the free disk space.") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Error(f"memory ran out ({brief(error)}). Use a smaller model or input, or another --device.") from None
