"""A table's settings, and the versioned description that its server publishes."""

import dataclasses
import functools
import json
import math
import sys
from typing import Annotated, NamedTuple

import pydantic
from pydantic.dataclasses import dataclass

from replayline.tables.errors import ReplayError
from replayline.tables.layout import Layout
from replayline.tables.spec import Spec
from replayline.tables.windows import STRICT, Episodes, Segments, Sequences, Transitions, Window

FORMAT_VERSION = 1
MAX_PREFETCH = 64
# What Reverb spends on bookkeeping, from the growth of a server's resident memory.
_ITEM_BYTES, _CHUNK_BYTES, _REF_BYTES = 590, 780, 80

Count = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
Name = Annotated[str, pydantic.Field(pattern=r"^[\w.-]{1,100}$")]


@dataclass(frozen=True, config=STRICT)
class Uniform:
    """Every item is equally likely."""


@dataclass(frozen=True, config=STRICT)
class Prioritized:
    """An item's probability is proportional to `priority ** exponent`."""

    exponent: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.6


@dataclass(frozen=True, config=STRICT)
class Queue:
    """Every item is read once, oldest first. Writers wait while the table is full."""


class Limiter(NamedTuple):
    """Reverb's rule, in items: `inserts * samples_per_insert - samples` stays within bounds."""

    samples_per_insert: float
    min_size: int
    min_diff: float
    max_diff: float


_KINDS = {
    kind.__name__: kind
    for kind in (Transitions, Sequences, Episodes, Segments, Uniform, Prioritized, Queue)
}


@dataclass(frozen=True, config=STRICT)
class Table:
    """A named store of windows. Sizes count items, and each transition of a bundle.

    Attributes:
        sampler: By default `Queue()` for segments and `Uniform()` for the rest.
        capacity: Past this the oldest item is evicted, or a queue's writers wait.
        min_size: Readers wait until the table holds this many.
        samples_per_insert: Holds readers and writers to this ratio. None lets both run free.
        batch_size, prefetch: The readers' defaults. The limiter leaves room for that read-ahead.
    """

    name: Name
    window: pydantic.InstanceOf[Window]
    spec: pydantic.InstanceOf[Spec]
    _: dataclasses.KW_ONLY
    sampler: Uniform | Prioritized | Queue | None = None
    capacity: Count = 100_000
    min_size: Count = 1
    samples_per_insert: Annotated[float, pydantic.Field(gt=0, le=1e6)] | None = None
    batch_size: Count = 256
    prefetch: Annotated[int, pydantic.Field(ge=0, le=MAX_PREFETCH)] | None = None

    def __post_init__(self) -> None:
        if self.sampler is None:
            default = Queue() if isinstance(self.window, Segments) else Uniform()
            object.__setattr__(self, "sampler", default)
        if self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is above capacity {self.capacity}")
        if self.is_queue and (self.min_size > 1 or self.samples_per_insert is not None):
            raise ValueError("a Queue reads each item once: drop min_size and samples_per_insert")
        if isinstance(self.window, Episodes) and self.sampler != Uniform():
            raise ValueError("Episodes are sampled uniformly: drop sampler")
        self.layout.check()

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.spec, self.window)

    @property
    def is_queue(self) -> bool:
        return isinstance(self.sampler, Queue)

    @property
    def is_prioritized(self) -> bool:
        return isinstance(self.sampler, Prioritized)

    @property
    def priority_exponent(self) -> float | None:
        """What Reverb raises priorities to when it samples, or None if it ignores them."""
        if isinstance(self.sampler, Prioritized):
            return self.sampler.exponent
        # An episode's starts have priorities that sum to 1, which makes episodes equally likely.
        return 1.0 if isinstance(self.window, Episodes) else None

    @property
    def priority_board(self) -> str:
        """Where clients post the highest priority that they saw lately."""
        return f"{self.name}/max-priority"

    @property
    def default_prefetch(self) -> int:
        if self.prefetch is not None:
            return self.prefetch
        if self.is_queue:
            return 0  # What a reader holds when it closes is lost to a queue.
        if self.window.rows_per_item > 1:
            return 32  # A batch of bundles is so small that requests would be most of the cost.
        return 2 if self.layout.compressed else 8

    def items(self, rows: int) -> int:
        """The number of Reverb items that a batch of `rows` rows is made from."""
        return math.ceil(rows / self.window.rows_per_item)

    @property
    def _starts_per_item(self) -> int:
        return self.window.starts_per_item if isinstance(self.window, Episodes) else 1

    def stored_items(self, rows: int) -> int:
        """The number of Reverb items that a size such as `capacity` stands for."""
        return math.ceil(self.items(rows) / self._starts_per_item)

    @property
    def read_ahead(self) -> int:
        """Items that a reader may hold: those it prefetched, and the batch in hand."""
        return (self.default_prefetch + 1) * self.items(self.batch_size)

    @functools.cached_property
    def limiter(self) -> Limiter:
        min_size = self.stored_items(self.min_size)
        if self.is_queue:
            return Limiter(1, 1, 0, self.stored_items(self.capacity))
        if self.samples_per_insert is None:
            return Limiter(1, min_size, -sys.float_info.max, sys.float_info.max)
        ratio = self.samples_per_insert * self._starts_per_item
        # With this much slack, whenever one side is held up the other may go on.
        middle, slack = min_size * ratio, self.read_ahead + ratio
        return Limiter(ratio, min_size, middle - slack, middle + slack)

    def item_bytes(self, compression: float = 1.0) -> float:
        """Estimated server memory for one item, if its pixels shrink by `compression`."""
        layout = self.layout
        if layout.premade:
            rows: float = self.window.rows_per_item
            data, chunks, refs = rows * layout.transition.itemsize, rows / layout.block_rows, 1.0
        else:
            span, rows = float(layout.history + layout.geometry.positions), layout.geometry.period
            chunks, refs = rows / layout.block_rows, span / layout.block_rows + 1
            if layout.geometry.edge == "cross":
                rows, chunks, refs = span, 1, 1
            data = rows * layout.row.itemsize / (compression if layout.compressed else 1)
        if layout.stores_start_state:
            data, chunks, refs = data + layout.start_state.itemsize, chunks + 1, refs + 1
        return data + _ITEM_BYTES + chunks * _CHUNK_BYTES + refs * _REF_BYTES

    def to_json(self) -> str:
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in ("window", "sampler"):
            settings[name] = {"kind": type(settings[name]).__name__} | dataclasses.asdict(
                settings[name]
            )
        return json.dumps({"replayline": FORMAT_VERSION, **settings, "spec": self.spec.to_json()})

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def from_json(text: str) -> "Table":
        settings = json.loads(text)
        if (version := settings.pop("replayline")) != FORMAT_VERSION:
            raise ReplayError(
                f"table {settings.get('name')!r} has format version {version}, and this release "
                f"of replayline reads version {FORMAT_VERSION}"
            )
        for name in ("window", "sampler"):
            settings[name] = _KINDS[settings[name].pop("kind")](**settings[name])
        return Table(**{**settings, "spec": Spec.from_json(settings["spec"])})


@dataclass(frozen=True, config=STRICT)
class Board:
    """A small table of messages, such as weights, that never holds anyone up.

    It keeps the last `capacity` posts. A read gives the one with the highest rank; from a
    `mailbox`, posts are instead collected once each, oldest first. A restored server's boards
    are empty.
    """

    name: str
    capacity: Count = 1
    mailbox: bool = False
