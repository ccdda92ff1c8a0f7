"""A real Reverb server in this process."""

import contextlib
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from replayline.tables import native, snapshots
from replayline.tables.checkpoints import Checkpoints
from replayline.tables.client import Client
from replayline.tables.errors import ReplayError
from replayline.tables.loopback import free_port, loopback_only
from replayline.tables.quiet import quiet
from replayline.tables.table import Board, Table

_PRIORITY_REPORTS = 32  # The "current maximum" is the highest of this many recent reports.
_SETTINGS = "tables.json"


def _differences(saved: Any, given: Any, path: str) -> list[str]:
    if isinstance(saved, dict) and isinstance(given, dict):
        return [
            difference
            for key in sorted(saved.keys() | given.keys())
            for difference in _differences(saved.get(key), given.get(key), f"{path}.{key}")
        ]
    if saved == given:
        return []
    if saved is None or given is None:
        saved, given = ("unset" if side is None else "set" for side in (saved, given))
    return [f"{path[1:]} was {saved} and is now {given}"]


class Server:
    """Serves `tables` until it is closed.

    Args:
        port: 0 picks a free one.
        public: Listen on every interface. Reverb has no authentication, so anyone who reaches the
            port can read, write and reset the tables. By default only loopback can.
        checkpoint_dir: Where `checkpoint()` saves. The newest whole one there is restored.
    """

    def __init__(
        self,
        tables: Table | Sequence[Table | Board],
        *,
        port: int = 0,
        public: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        served = [tables] if isinstance(tables, Table) else list(tables)
        self.tables = {table.name: table for table in served if isinstance(table, Table)}
        boards = [table for table in served if isinstance(table, Board)]
        prioritized = [table for table in self.tables.values() if table.is_prioritized]
        served += [Board(table.priority_board, _PRIORITY_REPORTS) for table in prioritized]
        names = [table.name for table in served]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"tables: needs at least one, each with its own name, got {names}")
        self._settings = dict.fromkeys(names, "board") | {
            name: json.loads(table.to_json()) for name, table in self.tables.items()
        }
        self.port = free_port(port)
        self.address = f"127.0.0.1:{self.port}"
        self._saving = threading.Lock()
        self._checkpoints: Checkpoints | None = None
        #: The checkpoint that the tables came from, if any.
        self.restored: Path | None = None
        with contextlib.ExitStack() as resources:
            if checkpoint_dir is None:
                scratch = Path(tempfile.gettempdir(), f"replayline-{os.urandom(16).hex()}")
                resources.callback(shutil.rmtree, scratch, ignore_errors=True)
            else:
                self._checkpoints = Checkpoints(Path(checkpoint_dir))
                resources.callback(self._checkpoints.close)
                scratch, self.restored = self._checkpoints.scratch, self._checkpoints.latest()
                self._check_restored_settings()
            with quiet(), contextlib.nullcontext() if public else loopback_only(self.port):
                self._server = native.start(served, self.port, scratch, self.restored)
            self._resources = resources.pop_all()
        if self.restored is not None:
            with Client(self.address) as client:
                for board in boards:  # Old messages would be taken for news.
                    client.shards[0].clear(board.name)

    def _check_restored_settings(self) -> None:
        """Reverb would silently keep the saved settings over the given ones."""
        if self.restored is not None:
            saved = json.loads((self.restored / _SETTINGS).read_bytes())
            if differences := _differences(saved, self._settings, ""):
                raise ReplayError(
                    f"{self.restored} was saved with other settings: {'; '.join(differences)}. "
                    "Change them back, or move the checkpoints away to start empty"
                )

    def _snapshot(self) -> Path:
        with quiet(), Client(self.address) as client:
            return Path(client.shards[0].checkpoint())

    def checkpoint(self) -> Path:
        """Saves every item that writers have had confirmed. Clients can go on meanwhile."""
        if self._checkpoints is None:
            raise ValueError("checkpoint_dir: give the Server one to save in")

        def write(_: Path) -> Path:
            snapshot = self._snapshot()
            snapshots.verify(snapshot)
            (snapshot / _SETTINGS).write_text(json.dumps(self._settings, indent=1))
            return snapshot

        with self._saving:
            return self._checkpoints.save(write)

    def read_back(self, table: str | None = None) -> Any:
        """All of a table's items as one batch, oldest first, or None if it is empty.

        It samples nothing, so limiters and queues are left as they were. `weight` holds each
        item's priority. It is meant for tests and debugging: the whole table is decoded.
        """
        names = list(self.tables) if table is None else [table]
        if len(names) != 1 or names[0] not in self.tables:
            raise ValueError(f"table: name one of {list(self.tables)}")
        with self._saving:
            snapshot = self._snapshot()
            try:
                columns = snapshots.read_items(snapshot, self.tables[names[0]])
            finally:
                shutil.rmtree(snapshot)
        return columns and self.tables[names[0]].layout.to_batch(columns)

    def close(self) -> None:
        """Stops the server and frees its memory. Close its writers first."""
        with self._resources, quiet():
            if self._server is not None:
                self._server.Stop()
            self._server = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
