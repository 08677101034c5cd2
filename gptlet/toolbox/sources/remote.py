"""Texts on the network: a URL's file, and the revision of a hub dataset."""

import hashlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gptlet.errors import Error, brief, require
from gptlet.files import cache_folder, draft_folder, file_digest, locked_beside, require_room, slug
from gptlet.terminal import note, working

# A password may hold any character, and only digits can follow a host's colon.
CREDENTIALS = re.compile(r"(?<=://)(?:[^/?#]*@|[^/:\[]*:(?!\d*/).*@)")


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """A URL without its user, password and query, as it is stored and shown. Any other text stays as it is."""
    if "://" not in text:
        return text
    return re.split("[?#]", CREDENTIALS.sub("", text, count=1))[0]


def path_in(url: str) -> str:
    return unquote(without_secrets(url).partition("://")[2].partition("/")[2])


def download(url: str) -> Path:
    """Fetch it every time, since it may have changed. The last copy serves only when the host does not answer."""
    import requests

    shown = without_secrets(url)
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode(errors="replace")).hexdigest()[:20]
    name = slug("text" + "".join(Path(path_in(url)).suffixes[-2:]))
    try:
        response = requests.get(url, stream=True, timeout=(5, 30))
    except (requests.RequestException, ValueError) as error:
        if not (folder / name).exists():
            raise _not_downloaded(shown, type(error).__name__) from None  # the error's own text has the whole URL
        note(f"{shown} could not be reached, so the copy from last time is used.")
        return folder / name

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with response, draft_folder(folder / name) as draft:
        if not response.ok:
            raise _not_downloaded(shown, f"{response.status_code} {response.reason}")
        is_page = "html" in response.headers.get("Content-Type", "") and ".htm" not in name
        require(not is_page, f"{shown} is a web page, not a text file. Use the link to the raw file.")
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdigit() else 0
        require_room(draft, total, shown)
        try:
            with open(draft / name, "wb") as file, working("Downloading", total or None) as bar:
                for chunk in response.iter_content(2**20):
                    bar(advance=file.write(chunk))
        except requests.RequestException:
            raise _not_downloaded(shown, "it broke off") from None
        with locked_beside(folder):  # another process may be reading the last copy, which stays if it is the same
            if not (folder / name).exists() or file_digest(folder / name) != file_digest(draft / name):
                (draft / name).chmod(0o600)
                (draft / name).replace(folder / name)
    return folder / name


def _not_downloaded(url: str, cause: str) -> Error:
    return Error(f"{url} could not be downloaded ({cause}). Check the address and the network.")


def hub_name(text: str) -> tuple[str, str | None]:
    """The NAME and CONFIG in hf:NAME[:CONFIG]."""
    text = text.removeprefix("hf:")
    name, _, config = text.rpartition(":")
    return (name, config) if name and not Path(text).is_dir() else (text, None)


def newest_revision(dataset: str) -> str:
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return ask_hub(dataset, lambda: huggingface_hub.dataset_info(dataset, timeout=10).sha or "")


def ask_hub(dataset: str, request: Callable[[], Any]) -> Any:
    """A busy hub is asked again. With no network there is no answer at all, and that is an error at once."""
    waits = iter((1, 2, 5, 10, 20))  # seconds
    while True:
        try:
            return request()
        except Exception as error:  # of the network or the hub
            if not is_outage(error, if_unanswered=False) or (wait := next(waits, None)) is None:
                raise unreadable_dataset(dataset, error) from error
            note(f"The hub is busy ({brief(error)}). Trying again in {wait} s.")
            time.sleep(wait)


def is_outage(error: BaseException | None, if_unanswered: bool = True) -> bool:
    """Of the hub or the network. The libraries in between wrap such an error in their own."""
    while error:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
        is_unanswered = isinstance(error, ConnectionError | TimeoutError) or "TransportError" in repr(type(error).mro())
        if is_unanswered and if_unanswered:
            return True
        error = error.__cause__ or error.__context__
    return False


def unreadable_dataset(dataset: str, error: Exception) -> Error:
    way_out = "Check the network, and the name: hf:NAME[:CONFIG]. A gated or private dataset needs: hf auth login"
    return Error(f"{dataset} could not be read ({brief(error)}).\n{way_out}")


@contextmanager
def command_without_secrets() -> Iterator[None]:
    """wandb records the command line."""
    command = sys.argv
    sys.argv = [without_secrets(word) for word in command]
    try:
        yield
    finally:
        sys.argv = command
