"""Testing your own code against a real server: pytest test_own_code.py

The `replay_server` fixture comes with replayline.
"""

from replayline.tables import Array, Spec, Table, Transitions
from replayline.writers import Writer


def play_countdown(writer):
    """The code under test."""
    for left in (3, 2, 1):
        writer.append(left, 0, 1.0, left == 1, False, left - 1)


def test_countdown_writes_its_returns(replay_server):
    spec = Spec(observation=Array((), "int32"), action=Array((), "int32"))
    server = replay_server(Table("replay", Transitions(n_step=2, gamma=0.5), spec))
    with Writer(server.address) as writer:
        play_countdown(writer)
    written = server.read_back()
    assert written.reward.tolist() == [1.5, 1.5, 1]
    assert written.discount.tolist() == [0.25, 0, 0]
