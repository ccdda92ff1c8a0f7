"""The adder family: our adders beside Acme's, both through the one-step `add` interface.

Both get the same timesteps, and write to a server in another process. Acme's adders are tuned as
in the replay family. The time includes the wait for the server to confirm every item.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import dm_env
import numpy as np
from acme import specs

from benchmarks.acme_peer import AcmePeer
from benchmarks.experience import prepare
from benchmarks.options import Options
from benchmarks.ours import Ours
from benchmarks.results import Result
from benchmarks.server_process import server_process
from benchmarks.timing import WARM_UP_SECONDS, calls_per_second
from benchmarks.workloads import (
    CAPACITY,
    DISCOUNT,
    PRIORITY_EXPONENT,
    STATE_SIZE,
    VECTOR_TRANSITIONS,
    WORKLOADS,
    Observation,
    Sequences,
    Transitions,
    Workload,
)
from replayline.pipeline import acme as replay
from replayline.tables import Prioritized, Server

TARGET = 5

_Episode = tuple[dm_env.TimeStep, list[tuple[Any, dm_env.TimeStep, Any]]]


class _Acme(AcmePeer):
    @property
    def adder(self) -> Any:
        return self._adders[0]


class _Ours(Ours):
    """Stores the same items as Acme: with sequences, the LSTM's state at every step."""

    start_only: tuple[str, ...] = ()
    adder: Any

    def serve(self, port: int) -> AbstractContextManager[object]:
        workload, scalar = self.workload, specs.Array((), np.float32)
        observation = specs.Array(workload.observation.shape, workload.observation.dtype)
        spec = specs.EnvironmentSpec(observation, specs.Array((), np.int32), scalar, scalar)
        options: dict[str, Any] = {"sampler": Prioritized(PRIORITY_EXPONENT), "capacity": CAPACITY}
        match workload:
            case Sequences(length=length, period=period):
                extras = {"core_state": (specs.Array((STATE_SIZE,), np.float32),) * 2}
                options |= {"extras_spec": extras, "start_only": self.start_only}
                table = replay.sequence_table(spec, length, period, **options)
            case Transitions(n_step=n_step):
                table = replay.transition_table(spec, n_step, DISCOUNT, **options)
        return Server(table, port=port)

    def connect(self, address: str) -> None:
        match self.workload:
            case Sequences(length=length, period=period):
                self.adder = replay.SequenceAdder(address, length, period)
            case Transitions(n_step=n_step):
                self.adder = replay.NStepTransitionAdder(address, n_step, DISCOUNT)
        self._writer = self.adder.writer


class _OursStartOnly(_Ours):
    """Stores the state only where a sequence starts, which Acme's adder cannot."""

    start_only = ("core_state",)


_SEQUENCES = next(
    workload
    for workload in WORKLOADS
    if isinstance(workload, Sequences) and workload.observation is Observation.VECTOR
)
_CASES: dict[str, tuple[Workload, type[_Ours]]] = {
    "Acme add, n-step": (VECTOR_TRANSITIONS, _Ours),
    "Acme add, sequences, state at every step": (_SEQUENCES, _Ours),
    "Acme add, sequences, state at the start": (_SEQUENCES, _OursStartOnly),
}


def _episodes(workload: Workload) -> list[_Episode]:
    episodes: list[_Episode] = []
    last = True
    for tick in prepare(workload, 1).loop:
        if last:
            episodes.append((dm_env.restart(tick.observation[0]), []))
        last = tick.terminated[0] or tick.truncated[0]
        timestep = dm_env.TimeStep(
            dm_env.StepType.LAST if last else dm_env.StepType.MID,
            tick.reward[0],
            np.float32(not tick.terminated[0]),
            tick.next_observation[0],
        )
        episodes[-1][1].append((tick.action[0], timestep, tuple(half[0] for half in tick.state)))
    return episodes


def _steps_per_second(contender: _Acme | _Ours, episodes: list[_Episode], **timing: Any) -> float:
    adder = contender.adder

    def play() -> None:
        for first, steps in episodes:
            adder.add_first(first)
            for action, timestep, extras in steps:
                adder.add(action, timestep, extras)

    rate = calls_per_second(play, finish=contender.flush, **timing)
    return rate * sum(len(steps) for _, steps in episodes)


def run(options: Options) -> Iterator[Result]:
    for name, (workload, ours) in _CASES.items():
        if not options.selects(name) or 1 not in options.envs:
            continue
        episodes = _episodes(workload)
        kinds: list[type[_Acme | _Ours]] = [ours, _Acme]
        contenders = [kind(workload, 1) for kind in kinds if options.enters(kind.name)]
        rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        with ExitStack() as stack:
            for contender in contenders:
                server = stack.enter_context(server_process(type(contender), workload, 1))
                contender.connect(server.address)
                stack.callback(contender.close)
                _steps_per_second(contender, episodes, seconds=WARM_UP_SECONDS)
            for _ in range(options.repeats):  # In turns, so that a slow spell hits both.
                for contender in contenders:
                    rates[contender.name].append(_steps_per_second(contender, episodes))
        yield Result(
            name=name, unit="steps/s", ours=rates.pop(Ours.name, []), peers=rates, target=TARGET
        )
