"""A reader as a tf.data.Dataset."""

import contextlib
import signal
import socket
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from replayline.tables import Interrupted
from replayline.tables.layout import Columns


class _SignalWatch:
    """Sees Ctrl-C from a TensorFlow thread.

    While the main thread is inside TensorFlow, Python runs no signal handler. It does note each
    signal on a wake-up socket, so a wait can fail the op and let the handler run.
    """

    def __init__(self) -> None:
        self._inbox, self._outbox = socket.socketpair()
        self._inbox.setblocking(False)
        self._outbox.setblocking(False)

    def install(self) -> None:
        with contextlib.suppress(ValueError):  # Only the main thread may.
            previous = signal.set_wakeup_fd(self._outbox.fileno(), warn_on_full_buffer=False)
            if previous not in (-1, self._outbox.fileno()):  # An event loop has it.
                signal.set_wakeup_fd(previous)

    def checker(self) -> Callable[[], None]:
        """A check for one wait. Its first call clears signals that were handled long ago."""
        waiting = False

        def check() -> None:
            nonlocal waiting
            with contextlib.suppress(BlockingIOError):
                if {signal.SIGINT, signal.SIGTERM} & set(self._inbox.recv(4096)) and waiting:
                    raise Interrupted("a signal arrived while waiting for a batch")
            waiting = True

        return check


_watch = _SignalWatch()


def as_dataset(
    next_columns: Callable[[Callable[[], None]], Columns],
    example: Columns,
    to_batch: Callable[[Columns], Any],
) -> tf.data.Dataset:
    _watch.install()
    paths = list(example)

    def fetch() -> list[Any]:
        columns = next_columns(_watch.checker())
        return [columns[path] for path in paths]

    def batch(_: tf.Tensor) -> Any:
        tensors = tf.numpy_function(fetch, [], [example[path].dtype for path in paths])
        for path, tensor in zip(paths, tensors, strict=True):
            tensor.set_shape(example[path].shape)
        return to_batch(dict(zip(paths, tensors, strict=True)))

    # The reader does the reading ahead. More of it here would break the bound on stale priorities.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    function = tf.autograph.experimental.do_not_convert(batch)
    return tf.data.Dataset.from_tensors(0).repeat().map(function).with_options(options)
