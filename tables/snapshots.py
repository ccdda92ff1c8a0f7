"""Reads the files that Reverb saves: zlib streams of TFRecords."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replayline.tables import wire
from replayline.tables.assemble import unpack
from replayline.tables.errors import ReplayError
from replayline.tables.layout import Columns
from replayline.tables.table import Table

_READ_BYTES = 2**16


def _inflate(file: Path) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    with file.open("rb") as stream:
        while data := stream.read(_READ_BYTES):
            yield inflater.decompress(data)
    if not inflater.eof:
        raise ReplayError(f"{file.name} was cut short; is the disk full?")


def _records(file: Path) -> Iterator[bytes]:
    data, start = b"".join(_inflate(file)), 0
    while start < len(data):  # Each is its size, a checksum, its bytes and a checksum.
        size = int.from_bytes(data[start : start + 8], "little")
        yield data[start + 12 : start + 12 + size]
        start += size + 16


def verify(snapshot: Path) -> None:
    """Reverb does not report a failure to write a file's last bytes, so read them back."""
    for name in ("tables", "items", "chunks"):
        for _ in _inflate(snapshot / f"{name}.tfrecord"):
            pass


def read_items(snapshot: Path, table: Table) -> Columns | None:
    """The columns of all the table's items, oldest first, with priorities as the weights."""
    saved = map(wire.saved_item, _records(snapshot / "items.tfrecord"))
    items = [item for item in saved if item.table == table.name]
    if not items:
        return None
    payloads = dict(map(wire.saved_chunk, _records(snapshot / "chunks.tfrecord")))
    columns = unpack(
        table.layout,
        [payloads[key] for item in items for key in item.refs],
        np.array([len(item.refs) for item in items]),
        np.array([item.anchor for item in items]),
        time_major=False,
    )
    bundle = table.window.rows_per_item
    columns["key"] = np.array([item.key for item in items], np.uint64).repeat(bundle)
    columns["weight"] = np.array([item.priority for item in items], np.float32).repeat(bundle)
    return columns
