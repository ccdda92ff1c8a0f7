"""A connection to one Reverb server."""

import contextlib
import queue
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc
import numpy as np

from replayline.tables import wire
from replayline.tables.errors import ReplayError, ServerUnavailable
from replayline.tables.status import TableStatus
from replayline.tables.table import Table

CALL_SECONDS = 2.0
_TRANSFER_SECONDS = 30.0
_PROBE_SECONDS = 0.5
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Find a server that is back, perhaps at a new IP address, within about a second.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    # Reverb refuses frequent pings, but these also make TCP give up on a cut network in 5 s.
    ("grpc.keepalive_time_ms", 600_000),
    ("grpc.keepalive_timeout_ms", 5000),
]


class Post(NamedTuple):
    """A message on a `Board`."""

    payload: bytes
    rank: float


class Stream:
    """A two-way call that stays open. Requests are queued, and responses read in order."""

    def __init__(self, shard: "Shard", method: str, encode: Any = None, **options: Any) -> None:
        self._shard = shard
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with shard.errors():
            start = shard.channel.stream_stream(wire.SERVICE + method, encode)
            self._call = start(iter(self._requests.get, None), **options)

    def send(self, request: Any) -> None:
        self._requests.put(request)

    def receive(self) -> bytes:
        with self._shard.errors():
            response: bytes | None = next(self._call, None)
        if response is None:
            raise ServerUnavailable(f"{self._shard.address} ended the stream")
        return response

    def receive_samples(self, count: int) -> wire.Samples:
        parser = wire.SampleParser(count)
        while not parser.add(self.receive()):
            pass
        return parser.samples()

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)


class Shard:
    """Bounded calls to the server at `address`. They raise ServerUnavailable if it is away."""

    def __init__(self, address: str) -> None:
        if not re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):\d{1,5}", address):
            raise ValueError(f"address must be HOST:PORT, not {address!r}")
        self.address = address
        self.channel = grpc.insecure_channel(f"dns:///{address}", _OPTIONS)
        #: When a call first went unanswered, or None while the server is thought to be up.
        self.down_since: float | None = None
        self._info = self.channel.unary_unary(wire.SERVICE + "ServerInfo")
        self._mutate = self.channel.unary_unary(wire.SERVICE + "MutatePriorities")
        self._probe: Any = None
        self._probed_at = 0.0
        self._closed = False

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Translates gRPC's errors, and notes when the server has gone."""
        try:
            yield
        except grpc.RpcError as error:
            if error.code() not in _PASSING:
                raise ReplayError(f"{self.address}: {error.details()}") from None
            self.down_since = self.down_since or time.monotonic()
            raise ServerUnavailable(f"{self.address} does not answer: {error.details()}") from None
        except ValueError:
            if not self._closed:
                raise
            raise ServerUnavailable(f"the connection to {self.address} is closed") from None

    def probe(self) -> None:
        """Brings `down_since` up to date in the background."""

        def note(call: Any) -> None:
            with contextlib.suppress(ReplayError, grpc.FutureCancelledError), self.errors():
                call.result()
                self.down_since = None

        now = time.monotonic()
        if now - self._probed_at > _PROBE_SECONDS and (self._probe is None or self._probe.done()):
            self._probed_at = now
            with contextlib.suppress(ServerUnavailable), self.errors():
                self._probe = self._info.future(b"", timeout=CALL_SECONDS)
                self._probe.add_done_callback(note)

    def infos(self) -> dict[str, wire.TableInfo]:
        """The counters of every table and board."""
        with self.errors():
            response = self._info(b"", timeout=CALL_SECONDS)
        self.down_since = None
        return wire.table_infos(response)

    def statuses(self) -> dict[str, TableStatus]:
        """The status of every table that replayline made."""
        return {
            name: TableStatus(Table.from_json(info.description), *info[1:])
            for name, info in self.infos().items()
            if info.description.startswith('{"replayline"')
        }

    def status(self, table: Table) -> TableStatus:
        """Also checks that this server, which may have restarted, still agrees on the table."""
        status = self.statuses().get(table.name)
        if status is None:
            raise ReplayError(f"{self.address} has no table {table.name!r}")
        for part in ("spec", "window", "sampler"):
            if getattr(status.table, part) != getattr(table, part):
                raise ReplayError(f"table {table.name!r} has a different {part} at {self.address}")
        return status

    def open(self, table: Table, method: str, encode: Any = None) -> Stream:
        """A stream to a server that agrees on `table`."""
        stream = Stream(self, method, encode)
        try:
            self.status(table)  # Checked second: a restart in between then breaks the stream.
        except ReplayError:
            stream.close()
            raise
        return stream

    def update_priorities(self, table: str, keys: wire.Keys, priorities: wire.Floats) -> None:
        with self.errors():
            self._mutate(wire.priority_request(table, keys, priorities), timeout=CALL_SECONDS)

    def checkpoint(self) -> str:
        """Has the server save its tables, which has no deadline, and returns where."""
        call = self.channel.unary_unary(wire.SERVICE + "Checkpoint")
        with self.errors():
            return wire.checkpoint_path(call(b""))

    def post(self, board: str, payload: bytes = b"", rank: float = 1.0) -> None:
        """Puts a message on a `Board`. `rank` must be positive."""
        if not 0 < rank < np.inf:
            raise ValueError(f"rank must be positive and finite, not {rank}")
        key = secrets.randbits(63) + 1
        keys, one = np.array([key], np.uint64), np.ones(1, np.int64)
        parcel = wire.Parcel(keys, np.array([rank], float), one - 1, one, keys, {key: payload})
        seconds = _TRANSFER_SECONDS if payload else CALL_SECONDS
        with contextlib.closing(Stream(self, "InsertStream", timeout=seconds)) as stream:
            stream.send(wire.insert_request(board, parcel, set()))
            stream.receive()

    def board_info(self, board: str) -> wire.TableInfo:
        info = self.infos().get(board)
        if info is None:
            raise ReplayError(f"{self.address} has no board {board!r}")
        return info

    def _take(self, board: str, count: int) -> list[Post]:
        if not count:
            return []
        with contextlib.closing(Stream(self, "SampleStream", timeout=_TRANSFER_SECONDS)) as stream:
            stream.send(wire.sample_request(board, count))
            samples = stream.receive_samples(count)
        return list(map(Post, samples.chunks, samples.priorities.tolist()))

    def read(self, board: str) -> Post | None:
        """The highest-ranked message on a `Board`, or None if it is empty."""
        return next(iter(self._take(board, min(1, self.board_info(board).size))), None)

    def collect(self, mailbox: str) -> list[Post]:
        """Takes every message from a mailbox, which must have one reader."""
        return self._take(mailbox, self.board_info(mailbox).size)

    def clear(self, board: str) -> None:
        with self.errors():
            call = self.channel.unary_unary(wire.SERVICE + "Reset")
            call(wire.reset_request(board), timeout=_TRANSFER_SECONDS, wait_for_ready=True)

    def close(self) -> None:
        self._closed = True
        self.channel.close()
