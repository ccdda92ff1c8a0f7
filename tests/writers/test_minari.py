import subprocess
import sys

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from replayline.pipeline import Reader
from replayline.tables import Episodes, Segments, Sequences, Table, Transitions
from replayline.writers import Writer
from replayline.writers.minari import fill, table_for

LENGTHS = [1, 7, 5000, 30]


@pytest.fixture
def dataset(tmp_path, monkeypatch, recwarn):
    """Only the first episode terminates; the others just stop."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations={"t": np.arange(n + 1, dtype=np.float32)[:, None]},
            actions=np.zeros(n, np.int64),
            rewards=[1.0] * n,
            terminations=[n == 1] * n,
            truncations=[False] * n,
        )
        for n in LENGTHS
    ]
    return minari.create_dataset_from_buffers(
        "counting-v0",
        episodes,
        observation_space=spaces.Dict(t=spaces.Box(0, 1e4, (1,))),
        action_space=spaces.Discrete(2),
    )


def test_transitions_stay_within_their_episodes(replay_server, dataset):
    server = replay_server(table_for(dataset, Transitions(2, 0.5)))
    assert fill(server.address, dataset)[:2] == (sum(LENGTHS), len(LENGTHS))
    batch = server.read_back()
    steps = np.hstack([batch.observation["t"], batch.next_observation["t"]]).tolist()
    assert sorted(steps) == sorted([t, min(t + 2, n)] for n in LENGTHS for t in range(n))
    assert (batch.discount == 0).sum() == 1


@pytest.mark.parametrize(
    "window",
    [Transitions(3), Transitions(bundle=8), Sequences(8, 2, 3), Episodes(starts_per_item=4)],
)
def test_limited_table_fills_and_then_keeps_its_ratio(replay_server, dataset, window):
    table = table_for(dataset, window, capacity=10_000, samples_per_insert=8, batch_size=8)
    server = replay_server(table)
    fill(server.address, dataset)
    with Reader(server.address) as reader, Writer(server.address) as writer:
        assert reader.ready()
        assert reader.due(writer) == 0


def test_queue_takes_the_whole_dataset(replay_server, dataset):
    server = replay_server(table_for(dataset, Segments(10)))
    assert fill(server.address, dataset).items == {"replay": sum(LENGTHS) // 10}


def test_table_that_would_stall_is_refused(replay_server, dataset):
    spec = table_for(dataset, Transitions()).spec
    server = replay_server(Table("t", Transitions(), spec, samples_per_insert=8))
    with pytest.raises(ValueError, match="table_for"):
        fill(server.address, dataset)
    assert server.read_back() is None


def test_example(dataset):
    output = subprocess.check_output(
        [sys.executable, "examples/from_minari.py", dataset.id], text=True
    )
    assert "mean 3-step reward 2.97" in output
