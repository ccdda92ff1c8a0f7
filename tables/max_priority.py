"""The current maximum priority, which Reverb does not track, shared between clients."""

import contextlib
import math
import time

from replayline.tables.client import Client
from replayline.tables.errors import ServerUnavailable
from replayline.tables.table import Table

REFRESH_SECONDS = 0.25
_REPORT_SECONDS = 2.0


class MaxPriority:
    """Clients report the highest priority that they set lately, or else sampled.

    The table's board keeps the latest reports, so the maximum falls again as errors shrink.
    """

    def __init__(self, client: Client, table: Table) -> None:
        self._client, self._board = client, table.priority_board
        self._seen = self._reported = 0.0
        self._current = 1.0
        self._reported_at = self._read_at = -math.inf

    def observe(self, priority: float) -> None:
        self._seen = max(self._seen, priority)

    def report(self) -> None:
        """Posts what was observed: at once after a jump, otherwise every few seconds."""
        due = time.monotonic() - self._reported_at > _REPORT_SECONDS
        if self._seen > (0 if due else 1.25 * self._reported):
            self._reported, self._seen = self._seen, 0.0
            self._reported_at = time.monotonic()
            for shard in self._client.live_shards():
                with contextlib.suppress(ServerUnavailable):
                    shard.post(self._board, rank=self._reported)

    def current(self) -> float:
        if time.monotonic() - self._read_at > REFRESH_SECONDS:
            for shard in self._client.live_shards():
                with contextlib.suppress(ServerUnavailable):
                    if post := shard.read(self._board):
                        self._current = post.rank
                        break
            self._read_at = time.monotonic()
        return self._current
