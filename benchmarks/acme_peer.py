"""Acme's adders, one for each environment, read through Acme's dataset."""

from typing import Any

import dm_env
import numpy as np
import reverb
import tensorflow as tf
from acme import specs
from acme.adders import reverb as adders
from acme.adders.reverb.sequence import EndBehavior
from acme.datasets.reverb import make_reverb_dataset

from benchmarks.acme_client import AcmeClient
from benchmarks.experience import Tick
from benchmarks.peer import Peer
from benchmarks.workloads import (
    DISCOUNT,
    EPISODE_LENGTH,
    STATE_SIZE,
    Chunks,
    Segments,
    Sequences,
    Transitions,
)

_ITEMS_IN_FLIGHT = 32
_EPISODE_CHUNK_LENGTH = 100
_COLUMNS = (
    *((name,) for name in ("observation", "action", "reward", "discount", "start_of_episode")),
    *(("extras", half) for half in range(2)),
    ("n_step_return",),
    ("total_discount",),
)
_ZERO, _ONE = np.float32(0), np.float32(1)


class AcmePeer(Peer):
    name = "acme"

    def signature(self) -> Any:
        workload = self.workload
        spec = specs.EnvironmentSpec(
            observations=specs.Array(workload.observation.shape, workload.observation.dtype),
            actions=specs.Array((), np.int32),
            rewards=specs.Array((), np.float32),
            discounts=specs.Array((), np.float32),
        )
        match workload:
            case Transitions():
                return adders.NStepTransitionAdder.signature(spec)
            case Sequences(length=length):
                # The adder has no way to keep state for some steps only.
                state = (specs.Array((STATE_SIZE,), np.float32),) * 2
                return adders.SequenceAdder.signature(spec, state, length)
            case Segments(length=length):
                return adders.SequenceAdder.signature(spec, (), length + 1)
        return adders.EpisodeAdder.signature(spec)

    def connect(self, address: str) -> None:
        self._address = address
        client = AcmeClient(address)
        self._adders = [self._adder(client) for _ in range(self.num_envs)]
        self._starting = [True] * self.num_envs

    def write(self, tick: Tick) -> None:
        for env, adder in enumerate(self._adders):
            if self._starting[env]:
                adder.add_first(dm_env.restart(tick.observation[env]))
            terminated = tick.terminated[env]
            self._starting[env] = last = terminated or tick.truncated[env]
            timestep = dm_env.TimeStep(
                dm_env.StepType.LAST if last else dm_env.StepType.MID,
                tick.reward[env],
                _ZERO if terminated else _ONE,
                tick.next_observation[env],
            )
            state = tick.state and (tick.state[0][env], tick.state[1][env])
            adder.add(tick.action[env], timestep, state)

    def flush(self) -> None:
        for adder in self._adders:
            adder._writer.flush()  # An adder's only public flush also ends the episode.

    def close(self) -> None:
        self._adders.clear()  # They close their writers in `__del__`.

    def dataset(self) -> tf.data.Dataset:
        workload = self.workload
        if not isinstance(workload, Chunks):
            return make_reverb_dataset(
                self._address, workload.batch_size, prefetch_size=2, num_parallel_calls=self.streams
            )

        def cut(episode: reverb.ReplaySample) -> Any:
            starts = (tf.shape(episode.data.reward)[0] - workload.length) // workload.period + 1
            start = workload.period * tf.random.uniform((), maxval=starts, dtype=tf.int32)
            return tf.nest.map_structure(lambda x: x[start : start + workload.length], episode.data)

        episodes = make_reverb_dataset(
            self._address, num_parallel_calls=self.streams, max_in_flight_samples_per_worker=4
        )
        return episodes.map(cut).batch(workload.batch_size, drop_remainder=True).prefetch(2)

    def _adder(self, client: AcmeClient) -> adders.ReverbAdder:
        adder: adders.ReverbAdder
        in_flight = {"max_in_flight_items": _ITEMS_IN_FLIGHT}
        match self.workload:
            case Transitions(n_step=n_step):
                adder = adders.NStepTransitionAdder(client, n_step, DISCOUNT, **in_flight)
                chunk_length = n_step + 1
            case Sequences(length=length, period=period):
                adder = adders.SequenceAdder(client, length, period, **in_flight)
                chunk_length = period
            case Segments(length=length):
                adder = adders.SequenceAdder(
                    client,
                    length + 1,
                    length,
                    end_of_episode_behavior=EndBehavior.CONTINUE,
                    **in_flight,
                )
                chunk_length = length
            case _:
                adder = adders.EpisodeAdder(client, EPISODE_LENGTH + 1, **in_flight)
                chunk_length = _EPISODE_CHUNK_LENGTH
        # Adders leave chunk lengths to Reverb's tuner, which starts at one step and is slow to
        # settle. Lengths that line up with the items sample runs of steps several times faster.
        for column in _COLUMNS:
            adder._writer.configure(
                column,
                num_keep_alive_refs=adder._max_sequence_length,
                max_chunk_length=chunk_length,
            )
        return adder
