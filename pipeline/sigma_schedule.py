"""The decay of Q(sigma)'s degree of sampling over a run (De Asis et al. 2018)."""

from typing import Literal

import tensorflow as tf

_NOT_STARTED = -1


class SigmaSchedule(tf.Module):
    """Sigma is `initial` for `random_steps` steps, then falls once every `period` episodes.

        exponential: max(floor, initial * (1 - decay) ** k)
        linear:      max(floor, initial - decay * k)

    k counts the whole periods since the first call that found the random steps over.

    Attributes:
        start: The episode count at that call, and the only state. Checkpoint it, and send it to
            actors with the weights, so that every process gets the same sigma from the counters.
    """

    def __init__(
        self,
        kind: Literal["exponential", "linear"] = "exponential",
        *,
        initial: float = 1.0,
        decay: float = 0.05,
        floor: float = 0.0,
        period: int = 1,
        random_steps: int = 0,
    ) -> None:
        super().__init__()
        if kind not in ("exponential", "linear"):
            raise ValueError(f"kind must be 'exponential' or 'linear', not {kind!r}")
        if not 0 <= floor <= initial <= 1:
            raise ValueError(f"sigma needs 0 <= floor <= initial <= 1, not {floor} and {initial}")
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, not {decay}")
        if period < 1:
            raise ValueError(f"period must be at least 1, not {period}")
        if random_steps < 0:
            raise ValueError(f"random_steps must be at least 0, not {random_steps}")
        self._kind, self._initial, self._decay, self._floor = kind, initial, decay, floor
        self._period, self._random_steps = period, random_steps
        self.start = tf.Variable(_NOT_STARTED, dtype=tf.int64, trainable=False)

    def __call__(self, env_steps: int, episodes: int) -> float:
        """Sigma, given the totals of the whole run. Call it outside `tf.function`."""
        if env_steps < self._random_steps:
            return self._initial
        if (start := int(self.start.numpy())) == _NOT_STARTED:
            self.start.assign(start := episodes)
        periods = max(0, episodes - start) // self._period
        if self._kind == "linear":
            return max(self._floor, self._initial - self._decay * periods)
        return max(self._floor, self._initial * (1 - self._decay) ** periods)
