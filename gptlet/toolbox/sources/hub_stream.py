"""The rows of a dataset on the hub, as a stream that outlasts an outage and can be taken up where it was left."""

import functools
import json
import re
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from gptlet.errors import Error, brief, require
from gptlet.files import replacing
from gptlet.hashing import hashed
from gptlet.terminal import note, some
from gptlet.toolbox.sources.remote import hub_name, unreadable_dataset
from gptlet.toolbox.sources.sources import Source

WAITS = (2, 5, 10, 20, 30, *[60] * 59)  # seconds between attempts: about an hour in all
FRAME = 2_000_000  # bytes of rows in one file of the spool


@dataclass
class Position:
    files: int = 0  # that have been read
    rows: int = 0  # of the next file


@functools.cache
def download_size(source: Source, split: str) -> int:
    """In bytes, or 0 if the hub does not say."""
    import datasets
    import fsspec

    try:
        builder = datasets.load_dataset_builder(*hub_name(source.name), revision=source.revision or None)
        return sum(system.size(path) for system, path in map(fsspec.url_to_fs, builder.config.data_files[split]))
    except Exception:  # reading the dataset will say what is wrong
        return 0


def open_split(source: Source, splits: list[str]) -> Any:
    """The first of `splits` that the dataset has, at the source's revision."""
    import datasets

    name, config = hub_name(source.name)
    try:
        dataset = datasets.load_dataset(name, config, streaming=True, revision=source.revision or None)
    except Exception as error:
        if isinstance(error, ValueError) and re.match("Config name is missing|BuilderConfig .* not found", str(error)):
            configs = some(datasets.get_dataset_config_names(name), 30)
            raise Error(f"{name} has the configs {configs}. Name one, as in hf:{name}:CONFIG.") from error
        raise unreadable_dataset(name, error) from error
    split = next((split for split in splits if split in dataset), None)
    require(split, f"{source.name} has no split {splits[0]}, only {', '.join(dataset)}. Use --split.")
    return dataset[split]


def is_outage(error: BaseException | None) -> bool:
    """Of the hub or the network. The libraries in between wrap such an error in their own."""
    while error:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
        if isinstance(error, ConnectionError | TimeoutError) or "TransportError" in repr(type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


def hub_records(source: Source, splits: list[str], position: Position) -> Iterator[dict[str, Any]]:
    """They begin at `position`, which is kept up to date: it is always just after the last row that was yielded."""
    dataset, waits = open_split(source, splits), iter(WAITS)
    while position.files < dataset.num_shards:
        try:
            for row in islice(dataset.shard(dataset.num_shards, position.files), position.rows, None):
                position.rows += 1
                waits = iter(WAITS)
                yield row
            position.files, position.rows = position.files + 1, 0
        except Exception as error:
            if not is_outage(error) or (wait := next(waits, None)) is None:
                raise unreadable_dataset(source.name, error) from error
            note(f"The hub does not answer ({brief(error)}). Going on in {wait} seconds, and nothing is lost.")
            time.sleep(wait)


def spooled_records(source: Source, splits: list[str], spool: Path) -> Iterator[dict[str, Any]]:
    """First the rows that an earlier pass or command left in the spool, and then the rest, which are added to it."""
    spool.mkdir(mode=0o700, exist_ok=True)
    paths = (spool / f"{hashed(source, splits):016x}-{number}" for number in count())
    position, frame = Position(), bytearray()
    while (path := next(paths)).exists():
        for line in zlib.decompress(path.read_bytes()).splitlines():
            position.files, position.rows, row = json.loads(line)
            yield row
    for row in hub_records(source, splits, position):
        # What JSON cannot hold, such as a picture, is no text anyway.
        frame += json.dumps([position.files, position.rows, row], default=lambda _: None).encode() + b"\n"
        if len(frame) >= FRAME:
            with replacing(path) as draft:
                draft.write_bytes(zlib.compress(frame, level=1))
            path, frame = next(paths), bytearray()
        yield row
