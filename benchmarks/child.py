"""A function in a process of its own, with a pipe to it."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import psutil


@contextlib.contextmanager
def child(work: Callable[..., None], *args: object) -> Iterator[tuple[psutil.Process, Connection]]:
    """Runs `work(pipe, *args)` until the body ends."""
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=work, args=(far, *args))
    process.start()
    far.close()  # So that a crash is an EOFError here, not a hang.
    try:
        yield psutil.Process(process.pid), near
    finally:
        process.kill()
        process.join()


def private_bytes(process: psutil.Process) -> int:
    """Resident memory, less the libraries' code."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)
