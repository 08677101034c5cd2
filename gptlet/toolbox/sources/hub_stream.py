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
from gptlet.toolbox.sources.remote import ask_hub, hub_name, is_outage, unreadable_dataset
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

    (name, config), revision = hub_name(source.name), source.revision or None
    try:
        dataset = ask_hub(name, lambda: datasets.load_dataset(name, config, streaming=True, revision=revision))
    except Error as error:
        if re.match("Config name is missing|BuilderConfig .* not found", str(error.__cause__)):
            configs = some(datasets.get_dataset_config_names(name), 30)
            raise Error(f"{name} has the configs {configs}. Name one, as in hf:{name}:CONFIG.") from error
        raise
    split = next((split for split in splits if split in dataset), None)
    require(split, f"{source.name} has no split {splits[0]}, only {', '.join(dataset)}. Use --split.")
    return dataset[split]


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
