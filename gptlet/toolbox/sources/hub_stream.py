"""The rows of a dataset on the hub, as a stream that outlasts an outage and can be taken up where it was left."""

import functools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gptlet.errors import Error, brief, require
from gptlet.terminal import count, duration, note, plural, size, some
from gptlet.toolbox.sources.remote import unreadable_dataset
from gptlet.toolbox.sources.sources import Source, hub_name

WAITS = (2, 5, 10, 20, 30, *[60] * 59)  # seconds between attempts: about an hour in all


@dataclass
class Position:
    """How much of a stream has been read."""

    files: int = 0
    rows: int = 0  # of the next file


@dataclass(frozen=True)
class Extent:
    """What the hub says of a split. Any of these may be unknown, and is then 0."""

    rows: int = 0
    files: int = 0
    byte_count: int = 0

    def __str__(self) -> str:
        rows = f"{count(self.rows)} rows, " if self.rows else ""
        return f"{rows}{size(self.byte_count)} in {plural(self.files, 'file')}"

    def progress(self, rows: int, position: Position) -> str:
        if self.rows:
            return f"Read {count(rows)} of {count(self.rows)} rows ({rows / self.rows:.0%})."
        return f"Read {count(rows)} rows, and {position.files:,} of {plural(max(1, self.files), 'file')}."


@functools.cache
def extent_of(source: Source, split: str) -> Extent:
    import datasets
    import fsspec

    try:
        builder = datasets.load_dataset_builder(*hub_name(source), revision=source.revision or None)
        files = [fsspec.url_to_fs(url) for url in builder.config.data_files[split]]
        rows = builder.info.splits[split].num_examples if split in (builder.info.splits or ()) else 0
        return Extent(rows, len(files), sum(system.size(path) for system, path in files))
    except Exception:  # reading the dataset will say what is wrong
        return Extent()


def open_split(source: Source, splits: list[str]) -> Any:
    """The first of `splits` that the dataset has, at the source's revision."""
    import datasets

    name, config = hub_name(source)
    try:
        dataset = datasets.load_dataset(name, config, streaming=True, revision=source.revision or None)
    except Exception as error:
        if isinstance(error, ValueError) and re.match("Config name is missing|BuilderConfig .* not found", str(error)):
            configs = datasets.get_dataset_config_names(name)
            listed = some(configs, 30)
            raise Error(f"{name} has the configs {listed}.\nName one, as in hf:{name}:{configs[0]}.") from error
        raise unreadable_dataset(name, error) from error
    split = next((split for split in splits if split in dataset), None)
    require(split, f"{source.name} has no split {splits[0]}, only {', '.join(dataset)}. Use --split.")
    return dataset[split]


def is_outage(error: BaseException | None) -> bool:
    """Of the hub or the network. The libraries in between wrap such an error in their own."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            return status in (408, 429) or status >= 500
        if isinstance(error, ConnectionError | TimeoutError) or "TransportError" in repr(type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


def hub_records(source: Source, splits: list[str], position: Position | None = None) -> Iterator[dict[str, Any]]:
    """They begin at `position`, which is kept up to date: it is always just after the last row that was yielded."""
    position = position or Position()
    dataset = open_split(source, splits)
    waits = iter(WAITS)
    while True:
        try:
            for row in _rows_from(dataset, position):
                waits = iter(WAITS)
                yield row
            return
        except Exception as error:
            if not is_outage(error) or (wait := next(waits, None)) is None:
                raise unreadable_dataset(hub_name(source)[0], error) from error
            note(f"The hub does not answer ({brief(error)}). Going on in {duration(wait)}, and nothing is lost.")
            time.sleep(wait)


def _rows_from(dataset: Any, position: Position) -> Iterator[dict[str, Any]]:
    while position.files < dataset.num_shards:
        for row in islice(dataset.shard(dataset.num_shards, position.files), position.rows, None):
            position.rows += 1
            yield row
        position.files, position.rows = position.files + 1, 0
