"""Measures contenders on one workload, taking turns so that a slow spell hits them all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from benchmarks.contender import Contender
from benchmarks.experience import Experience
from benchmarks.server_process import ServerProcess, server_process
from benchmarks.timing import calls_per_second, warm_calls_per_second
from benchmarks.workloads import Segments, Workload


@dataclass
class Figures:
    """One contender's measurements: steps/s, bytes/step, and rows/s by sampling interface."""

    write: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    sample: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class _Run:
    """A contender, connected to its server, and its place in the stream."""

    def __init__(self, contender: Contender, server: ServerProcess, experience: Experience) -> None:
        self.contender = contender
        self._server = server
        self._ticks = iter(experience)
        self._steps = 0
        contender.settle(self._ticks)

    def fill(self) -> float:
        """Fills the table, and returns the server's growth in bytes for each step.

        The first half is left out: it pays for threads and buffers, and writers that hold back
        whole episodes have yet to send them as fast as they take them.
        """
        half = self.contender.workload.fill_steps // 2
        self._write(half)
        before = self._server.resident_bytes()
        self._write(half)
        return (self._server.resident_bytes() - before) / half

    def write_rate(self) -> float:
        ticks_per_second = calls_per_second(self._write_tick, finish=self.contender.flush)
        return ticks_per_second * self.contender.num_envs

    def sample_rate(self, interface: str) -> float:
        with closing(self.contender.batches(interface)) as batches:
            return warm_calls_per_second(batches.__next__) * self.contender.workload.batch_size

    def drain_rate(self, workload: Segments, interface: str) -> float:
        """Tops a queue up to `fill_steps`, and times reading all of it but the first batches."""
        self._write(workload.fill_steps - self._steps)
        # The last segment of each environment may lack its bootstrap observation.
        segments = (self._steps // self.contender.num_envs - 1) // workload.length
        backlog = segments * self.contender.num_envs // workload.batch_size
        warm_up = backlog // 4
        with closing(self.contender.batches(interface)) as batches:
            for _ in range(warm_up):
                next(batches)
            rate = calls_per_second(batches.__next__, seconds=0, min_calls=backlog - warm_up)
        return rate * workload.batch_size

    def warm_up(self) -> None:
        self._write(self.contender.workload.fill_steps // 8)

    def _write(self, steps: int) -> None:
        for _ in range(steps // self.contender.num_envs):
            self._write_tick()
        self.contender.flush()

    def _write_tick(self) -> None:
        self.contender.write(next(self._ticks))
        self._steps += self.contender.num_envs


def measure(
    contenders: Sequence[type[Contender]],
    workload: Workload,
    experience: Experience,
    num_envs: int,
    repeats: int,
    limits: Mapping[str, Callable[[], object]],
) -> dict[str, Figures]:
    """Figures by name, of the contenders and of `limits`, whose calls each sample a batch."""
    figures: dict[str, Figures] = defaultdict(Figures)

    @contextmanager
    def start(kind: type[Contender]) -> Iterator[_Run]:
        with server_process(kind, workload, num_envs) as server:
            contender = kind(workload, num_envs)
            contender.connect(server.address)
            with closing(contender):
                yield _Run(contender, server, experience)

    turns = [(kind, interface) for kind in contenders for interface in kind.interfaces] * repeats

    if isinstance(workload, Segments):
        # A closed reader can still take items from a queue, so each turn has a new server.
        for kind, interface in turns:
            with start(kind) as run:
                run.warm_up()
                figures[kind.name].write.append(run.write_rate())
                figures[kind.name].sample[interface].append(run.drain_rate(workload, interface))
        return figures

    with ExitStack() as stack:
        runs = {kind.name: stack.enter_context(start(kind)) for kind in contenders}
        for name, run in runs.items():
            figures[name].memory.append(run.fill())
        # Sampling comes first, while every table holds the same steps.
        for kind, interface in turns:
            figures[kind.name].sample[interface].append(runs[kind.name].sample_rate(interface))
        for name, sample in [*limits.items()] * repeats:
            rate = warm_calls_per_second(sample) * workload.batch_size
            figures[name].sample["NumPy"].append(rate)
        for name, run in [*runs.items()] * repeats:
            figures[name].write.append(run.write_rate())
    return figures
