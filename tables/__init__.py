"""What an item is and where it lives."""

from replayline.tables.batches import ChunkBatch, SegmentBatch, SequenceBatch, TransitionBatch
from replayline.tables.client import Client
from replayline.tables.errors import Interrupted, ReplayError, ServerUnavailable
from replayline.tables.server import Server
from replayline.tables.spaces import spec_from_spaces
from replayline.tables.spec import Array, Frames, Image, Spec
from replayline.tables.status import TableStatus
from replayline.tables.table import Board, Prioritized, Queue, Table, Uniform
from replayline.tables.windows import Episodes, Segments, Sequences, Transitions

__all__ = [
    "Array",
    "Board",
    "ChunkBatch",
    "Client",
    "Episodes",
    "Frames",
    "Image",
    "Interrupted",
    "Prioritized",
    "Queue",
    "ReplayError",
    "SegmentBatch",
    "Segments",
    "SequenceBatch",
    "Sequences",
    "Server",
    "ServerUnavailable",
    "Spec",
    "Table",
    "TableStatus",
    "TransitionBatch",
    "Transitions",
    "Uniform",
    "spec_from_spaces",
]
