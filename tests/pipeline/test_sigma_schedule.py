import pytest
import tensorflow as tf

from replayline.pipeline.sigma_schedule import SigmaSchedule


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("exponential", [1, 1, 0.75, 0.75, 0.5625, 0.5625, 0.421875, 0.421875, 0.4]),
        ("linear", [1, 1, 0.75, 0.75, 0.5, 0.5, 0.4, 0.4, 0.4]),
    ],
)
def test_sigma_falls_every_period_to_the_floor(kind, expected):
    schedule = SigmaSchedule(kind, decay=0.25, floor=0.4, period=2)
    assert [schedule(0, episodes) for episodes in range(9)] == expected


def test_episodes_of_the_random_steps_do_not_count():
    schedule = SigmaSchedule(initial=0.8, decay=0.5, random_steps=100)
    totals = [(0, 0), (99, 7), (100, 7), (120, 8), (140, 9)]
    assert [schedule(*total) for total in totals] == [0.8, 0.8, 0.8, 0.4, 0.2]


def test_a_restored_schedule_continues(tmp_path):
    schedule, restored = (SigmaSchedule(decay=0.5, random_steps=100) for _ in range(2))
    schedule(100, 7)
    tf.train.Checkpoint(restored).read(tf.train.Checkpoint(schedule).write(f"{tmp_path}/saved"))
    assert restored(500, 9) == 0.25


def test_counters_from_before_the_start_do_not_raise_sigma():
    schedule = SigmaSchedule(decay=0.5)
    schedule(100, 7)
    assert schedule(90, 5) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"kind": "cosine"},
        {"initial": 1.5},
        {"floor": 0.6, "initial": 0.5},
        {"decay": -0.1},
        {"period": 0},
        {"random_steps": -1},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        SigmaSchedule(**setting)
