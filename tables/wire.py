"""Reverb 0.14's gRPC messages, a whole batch of items at a time.

Reverb's own clients pay several microseconds for each cell and item, and cannot be interrupted.
Here requests are laid out with NumPy and responses are parsed straight into columns. This is the
only module that knows the field numbers of reverb_service.proto and schema.proto.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

SERVICE = "/deepmind.reverb.ReverbService/"

Keys = NDArray[np.uint64]
Index = NDArray[np.int64]
Floats = NDArray[np.float64]


def _message(name: str, fields: dict[str, tuple[int, Any]]) -> Any:
    """A message class from {name: (number, type)}; a dict nests and a list repeats."""
    field_proto = descriptor_pb2.FieldDescriptorProto

    def describe(message: Any, fields: dict[str, tuple[int, Any]]) -> None:
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=field_proto.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = field_proto.LABEL_REPEATED, kind[0]
            if isinstance(kind, dict):
                field.type, field.type_name = field_proto.TYPE_MESSAGE, name.title()
                describe(message.nested_type.add(name=name.title()), kind)
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")

    file = descriptor_pb2.FileDescriptorProto(name=name)
    describe(file.message_type.add(name=name), fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


# Protobuf merges repeats of a singular message. Declaring each entry singular and its leaves
# repeated makes the C parser return one list for each field.
_SLICE = {"anchor": (2, ["int32"]), "count": (3, ["int32"])}
_CHUNK = {"data": (5, {"tensor": (1, {"payload": (8, ["bytes"])})})}
_ITEM = {
    "key": (1, ["uint64"]),
    "priority": (5, ["double"]),
    "inserted": (7, {"seconds": (1, ["int64"])}),
    "trajectory": (8, {"column": (1, {"slices": (1, _SLICE)})}),
}
_ENTRY = {
    "info": (1, {"item": (1, _ITEM), "probability": (2, ["double"]), "size": (3, "int64")}),
    "chunk": (2, _CHUNK),
}
_SHAPE = {"dims": (2, [{"size": (1, "int64")}])}
_SIGNATURE = {"spec": (33, {"name": (1, "string"), "shape": (2, _SHAPE), "dtype": (3, "int32")})}
_CALLS = {"completed": (2, "int64")}
_TABLE_INFO = {
    "limiter": (5, {"inserts": (5, _CALLS), "samples": (6, _CALLS)}),
    "signature": (6, _SIGNATURE),
    "size": (7, "int64"),
    "name": (8, "string"),
}
_SampleResponse = _message("SampleResponse", {"entry": (1, _ENTRY)})
_SampleRequest = _message("SampleRequest", {"table": (1, "string"), "count": (2, "int64")})
_InsertResponse = _message("InsertResponse", {"keys": (1, ["uint64"])})
_InfoResponse = _message("InfoResponse", {"tables": (2, [_TABLE_INFO])})
_CheckpointResponse = _message("CheckpointResponse", {"path": (1, "string")})
_Signature = _message("Signature", _SIGNATURE)
_SavedChunk = _message("SavedChunk", {"key": (1, "uint64"), **_CHUNK})
_SavedItem = _message(
    "SavedItem",
    {
        **_ITEM,
        "table": (2, "string"),
        "trajectory": (8, {"column": (1, {"slices": (1, {**_SLICE, "refs": (1, ["uint64"])})})}),
    },
)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """Items for one table, with every chunk that they refer to."""

    keys: Keys
    priorities: Floats
    anchors: Index
    counts: Index  # Item i refers to the next counts[i] of `refs`.
    refs: Keys
    chunks: dict[int, bytes]
    keep: frozenset[int] = frozenset()  # Chunks that later items may refer to again.

    @functools.cached_property
    def size(self) -> int:
        return sum(map(len, self.chunks.values()))

    def after(self, count: int) -> "Parcel":
        """The same without its first `count` items."""
        return Parcel(
            self.keys[count:],
            self.priorities[count:],
            self.anchors[count:],
            self.counts[count:],
            self.refs[self.counts[:count].sum() :],
            self.chunks,
            self.keep,
        )


class Samples(NamedTuple):
    """Sampled items of one server, in order."""

    keys: Keys
    priorities: Floats
    probabilities: Floats
    inserted_at: Index  # Whole seconds since the epoch, on the server's clock.
    anchors: Index
    counts: Index  # Item i has the next counts[i] of `chunks`.
    chunks: list[bytes]
    table_size: int


class SavedItem(NamedTuple):
    table: str
    key: int
    priority: float
    anchor: int
    refs: list[int]


class TableInfo(NamedTuple):
    description: str
    size: int
    inserted: int
    sampled: int


def _varints(values: Any, width: int) -> NDArray[np.uint8]:
    """Each value in exactly `width` bytes. Padding is legal, and gives all records one size."""
    shifts = np.arange(width, dtype=np.uint64)[:, None] * np.uint64(7)
    digits: NDArray[np.uint8] = (np.asarray(values, np.uint64) >> shifts).astype(np.uint8)
    digits[:-1] |= 0x80
    digits[-1] &= 0x7F
    return digits.T


def _records(count: int, *parts: bytes | NDArray[Any]) -> NDArray[np.uint8]:
    """`count` rows of bytes: constant parts side by side with [count, width] ones."""
    arrays = [np.frombuffer(p, np.uint8) if isinstance(p, bytes) else p for p in parts]
    records = np.empty((count, sum(array.shape[-1] for array in arrays)), np.uint8)
    start = 0
    for array in arrays:
        records[:, start : start + array.shape[-1]] = array
        start += array.shape[-1]
    return records


def _doubles(values: Floats) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values, "<f8").view(np.uint8).reshape(-1, 8)


def _text(tag: bytes, text: str) -> bytes:
    encoded = text.encode()
    return tag + _varints([len(encoded)], 2).tobytes() + encoded


def _chunks(chunks: dict[int, bytes]) -> list[bytes]:
    """InsertStreamRequest.chunks. Each is a tensor of one string, which Reverb stores as is."""
    sizes = np.fromiter(map(len, chunks.values()), np.int64, len(chunks))
    keys = np.fromiter(chunks, np.uint64, len(chunks))
    one_string = b"\x08\x07\x12\x04\x12\x02\x08\x01"  # dtype and tensor_shape
    tensor = sizes + len(one_string) + 6
    heads = _records(
        len(chunks),
        *(b"\x0a", _varints(tensor + 23, 5)),  # chunks
        *(b"\x08", _varints(keys, 10)),  # chunk_key
        *(b"\x2a", _varints(tensor + 6, 5)),  # data
        *(b"\x0a", _varints(tensor, 5), one_string),  # tensors
        *(b"\x42", _varints(sizes, 5)),  # string_val
    )
    parts = [b""] * (2 * len(chunks))
    parts[::2] = heads.view(f"V{heads.shape[1]}").ravel().tolist()
    parts[1::2] = chunks.values()
    return parts


def _items(table: str, parcel: Parcel) -> bytes:
    """InsertStreamRequest.items.

    The server never looks inside a slice, so an item's first slice carries its anchor and its
    number of chunks. The anchor is stored plus one, because protobuf drops a zero.
    """
    counts, name = parcel.counts, _text(b"\x12", table)
    column = 13 * counts + 10
    heads = _records(
        len(counts),
        *(b"\x12", _varints(column + 30 + len(name), 4)),  # items
        *(b"\x08", _varints(parcel.keys, 10), name),  # key, table
        *(b"\x29", _doubles(parcel.priorities)),  # priority
        *(b"\x42", _varints(column + 5, 4)),  # flat_trajectory
        *(b"\x0a", _varints(column, 4)),  # columns
        b"\x0a\x15",  # chunk_slices, whose chunk_key comes from `slices`
        *(b"\x10", _varints(parcel.anchors + 1, 4)),  # offset
        *(b"\x18", _varints(counts, 4)),  # length
    )
    slices = _records(len(parcel.refs), b"\x0a\x0b\x08", _varints(parcel.refs, 10))
    most = counts.max()
    if len(slices) == most * len(counts):
        return np.hstack([heads, slices.reshape(len(counts), -1)[:, 2:]]).tobytes()
    used = np.arange(most) < counts[:, None]
    padded = np.empty((*used.shape, 13), np.uint8)
    padded[used] = slices
    records = np.hstack([heads, padded.reshape(len(counts), -1)[:, 2:]])
    sizes = heads.shape[1] + 13 * counts - 2
    return records[np.arange(records.shape[1]) < sizes[:, None]].tobytes()


def insert_request(table: str, parcel: Parcel, held: set[int]) -> bytes:
    """Encodes `parcel` for a stream whose server holds the chunks `held`, which is updated."""
    new = {key: chunk for key, chunk in parcel.chunks.items() if key not in held}
    held.update(new)
    held &= parcel.keep
    keep = _records(len(held), b"\x18", _varints(np.fromiter(held, np.uint64, len(held)), 10))
    return b"".join([*_chunks(new), _items(table, parcel), keep.tobytes()])


def confirmed_items(response: bytes) -> int:
    return len(_InsertResponse.FromString(response).keys)


def priority_request(table: str, keys: Keys, priorities: Floats) -> bytes:
    updates = _records(
        len(keys), b"\x12\x14\x08", _varints(keys, 10), b"\x11", _doubles(priorities)
    )
    return _text(b"\x0a", table) + updates.tobytes()


def reset_request(table: str) -> bytes:
    return _text(b"\x0a", table)


def sample_request(table: str, count: int) -> bytes:
    return bytes(_SampleRequest(table=table, count=count).SerializeToString())


class SampleParser:
    """Collects the responses to one request. An item may be split over several."""

    def __init__(self, count: int) -> None:
        self._count, self._response = count, _SampleResponse()

    def add(self, response: bytes) -> bool:
        """Returns whether the request is now fully answered."""
        self._response.MergeFromString(response)
        entry = self._response.entry
        counts = entry.info.item.trajectory.column.slices.count
        chunks = len(entry.chunk.data.tensor.payload)
        return len(counts) == self._count and chunks == sum(counts[:])

    def samples(self) -> Samples:
        entry = self._response.entry
        item, slices = entry.info.item, entry.info.item.trajectory.column.slices

        def column(values: Sequence[Any], dtype: Any) -> NDArray[Any]:
            return np.fromiter(values[:], dtype, self._count)

        return Samples(
            column(item.key, np.uint64),
            column(item.priority, np.float64),
            column(entry.info.probability, np.float64),
            column(item.inserted.seconds, np.int64),
            column(slices.anchor, np.int64) - 1,
            column(slices.count, np.int64),
            entry.chunk.data.tensor.payload[:],
            entry.info.size,
        )


def table_infos(response: bytes) -> dict[str, TableInfo]:
    return {
        table.name: TableInfo(
            table.signature.spec.name,
            table.size,
            table.limiter.inserts.completed,
            table.limiter.samples.completed,
        )
        for table in _InfoResponse.FromString(response).tables
    }


def signature(description: str) -> bytes:
    """The one thing that Reverb publishes and saves for us: here the name of a string vector."""
    spec = {"name": description, "shape": {"dims": [{"size": -1}]}, "dtype": 7}
    return bytes(_Signature(spec=spec).SerializeToString())


def checkpoint_path(response: bytes) -> str:
    return str(_CheckpointResponse.FromString(response).path)


def saved_item(record: bytes) -> SavedItem:
    item = _SavedItem.FromString(record)
    slices = item.trajectory.column.slices
    return SavedItem(
        item.table, item.key[0], item.priority[0], slices.anchor[0] - 1, slices.refs[:]
    )


def saved_chunk(record: bytes) -> tuple[int, bytes]:
    chunk = _SavedChunk.FromString(record)
    return chunk.key, chunk.data.tensor.payload[0]
