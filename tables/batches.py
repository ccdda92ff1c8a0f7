"""What a reader yields. Fields are NumPy arrays or tensors, nested as in the spec.

B is the batch size and T the window's number of positions. A time-major reader swaps the two.
Padding is zero. `key` names the item for priority updates and `weight` is its importance weight.
"""

from typing import Any, NamedTuple


class TransitionBatch(NamedTuple):
    """n-step transitions, all [B, ...]: the target is `reward + discount * V(next_observation)`."""

    observation: Any
    action: Any
    reward: Any  # The discounted sum of `n_steps` rewards.
    discount: Any  # gamma ** n_steps, or 0 after a termination.
    next_observation: Any
    n_steps: Any  # Below n near an episode's end.
    extras: Any
    state: Any
    mask: Any  # False only for the rows that fill a writer's last bundle.
    key: Any
    weight: Any


class SequenceBatch(NamedTuple):
    """Burn-in, trained and lookahead steps of one episode, [B, T, ...].

    The target at position t is `n_step_reward[t] + n_step_discount[t] * V(t + n_steps[t])`. The
    last position is only for bootstrapping: its reward, discount and flags are zero.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any  # As the writer gave it: no gamma, and not zeroed by termination.
    terminated: Any
    truncated: Any
    extras: Any
    state: Any  # [B, ...], from before the first valid position; [B, T, ...] at every step.
    valid: Any  # The position holds a real observation, the episode's final one included.
    mask: Any  # The position is a real step of the trained part.
    n_step_reward: Any
    n_step_discount: Any
    n_steps: Any
    length: Any  # [B], the number of trained steps.
    key: Any  # [B]
    weight: Any  # [B]


class ChunkBatch(NamedTuple):
    """Stretches of finished episodes, [B, T, ...]."""

    observation: Any
    action: Any
    reward: Any
    nonterminal: Any  # 0 for the step that terminated and in the absorbing state after it.
    extras: Any
    state: Any
    mask: Any  # False past a truncation.
    key: Any  # [B]
    weight: Any  # [B]


class SegmentBatch(NamedTuple):
    """Consecutive steps of B environments, across episode ends, [B, T, ...]."""

    observation: Any
    action: Any
    reward: Any
    discount: Any  # As the writer gave it: no gamma, and not zeroed by termination.
    terminated: Any
    truncated: Any
    next_observation: Any  # The final observation where an episode ended.
    extras: Any
    state: Any  # [B, ...], from before the first step; [B, T, ...] at every step.
    key: Any  # [B]
    weight: Any  # [B]
