"""What a replay stack implements to enter the replay benchmarks."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from typing import ClassVar

from benchmarks.experience import Tick
from benchmarks.workloads import Workload


class Contender(ABC):
    """One stack on one workload. An instance serves one server's lifetime."""

    name: ClassVar[str]
    is_peer: ClassVar[bool] = False
    interfaces: ClassVar[tuple[str, ...]] = ("tf.data",)

    def __init__(self, workload: Workload, num_envs: int) -> None:
        self.workload = workload
        self.num_envs = num_envs

    @abstractmethod
    def serve(self, port: int) -> AbstractContextManager[object]:
        """Runs the server, on loopback only. Called on a fresh instance in the server's process.

        Writes must never wait for a reader: a queue needs room for `CAPACITY` steps.
        """

    @abstractmethod
    def connect(self, address: str) -> None:
        """Opens the writers."""

    def settle(self, ticks: Iterator[Tick]) -> None:  # noqa: B027
        """Lets a stack that tunes itself write untimed. It must leave the table empty."""

    @abstractmethod
    def write(self, tick: Tick) -> None:
        """Takes one step of every environment."""

    @abstractmethod
    def flush(self) -> None:
        """Returns once the server has confirmed every complete item. Episodes carry on."""

    @abstractmethod
    def batches(self, interface: str) -> Generator[object, None, None]:
        """Yields batches as a learner uses them. Closing the generator must stop all sampling."""

    @abstractmethod
    def close(self) -> None:
        """Closes the writers, while the server is still up."""
