"""The one check that every priority passes on its way to a table."""

from typing import Any

import numpy as np

from replayline.tables.wire import Floats

MIN_PRIORITY = 1e-8  # At 0 an item could never return, or would with an infinite weight.
MAX_PRIORITY = 1e9  # Far larger ones swamp the sums in Reverb's sampling tree for good.


def checked_priorities(values: Any, count: int) -> Floats:
    """A copy of `count` priorities that cannot harm a table."""
    priorities = np.asarray(values, np.float64)
    if priorities.shape != (count,):
        raise ValueError(f"priorities: expected shape ({count},), got {priorities.shape}")
    if count and not (priorities.min() >= 0 and priorities.max() <= MAX_PRIORITY):
        if nans := np.isnan(priorities).sum():
            raise ValueError(f"priorities: {nans} of {count} are NaN; has the learner diverged?")
        if priorities.min() < 0:
            raise ValueError(f"priorities: {priorities.min():g} is negative; use absolute errors")
        raise ValueError(
            f"priorities: {priorities.max():g} is above the limit of {MAX_PRIORITY:g}; "
            "has the learner diverged?"
        )
    return np.maximum(priorities, MIN_PRIORITY)
