"""A pytest plugin, active wherever replayline is installed, for testing code against replay."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest


@pytest.fixture
def replay_server() -> Iterator[Callable[..., Any]]:
    """Starts real servers in this process, with `Server`'s arguments, and stops them afterwards.

    See what was written with the server's `read_back()`.
    """
    from replayline.tables import Server  # Here, so that unrelated test runs do not pay for it.

    with contextlib.ExitStack() as servers:
        yield lambda *tables, **options: servers.enter_context(Server(*tables, **options))
