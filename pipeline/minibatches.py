"""Row indices for several epochs of learning from one batch."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def minibatches(
    size: int, batch_size: int | None, epochs: int, rng: np.random.Generator
) -> Iterator[NDArray[np.int64]]:
    """Indices that cover `range(size)` exactly once in each epoch.

    Every epoch is reshuffled with `rng`, and its last minibatch keeps the remainder. With
    `batch_size=None` an epoch is the full batch, in order.
    """
    for name, value in (("size", size), ("batch_size", batch_size), ("epochs", epochs)):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if batch_size is None:
        return (np.arange(size) for _ in range(epochs))
    orders = (rng.permutation(size) for _ in range(epochs))
    return (order[i : i + batch_size] for order in orders for i in range(0, size, batch_size))
