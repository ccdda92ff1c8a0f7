"""Checks one field of a step and copies it into place."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Clock(Protocol):
    tick: int


def conform(path: str, value: Any, dtype: np.dtype[Any], *shapes: tuple[int, ...]) -> NDArray[Any]:
    """`value` as an array of one of `shapes`, whose values `dtype` can hold."""
    if value is None:
        raise ValueError(f"{path} is missing")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: is not an array ({error})") from None
    if array.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        given = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise ValueError(f"{path}: expected numbers of dtype {dtype}, got {given}")
    if array.shape not in shapes:
        raise ValueError(f"{path}: expected shape {shapes[0]}, got {array.shape}")
    if array.dtype == dtype or dtype.kind in "fc":
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if (changed := cast != array).any():
        raise ValueError(f"{path}: dtype {dtype} cannot hold {array[changed][0]} ({array.dtype})")
    return cast


def batch_shapes(num_envs: int, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """One environment may leave out the batch axis."""
    return ((1, *shape), shape) if num_envs == 1 else ((num_envs, *shape),)


def copier(
    path: str, column: NDArray[Any], clock: Clock, *, shared: bool = False
) -> Callable[[Any], None]:
    """A function that puts a value into `column[clock.tick]`. This is the hot path of `append`.

    A `shared` field also takes one value for all environments.
    """
    dtype = column.dtype
    shapes = batch_shapes(column.shape[1], column.shape[2:]) + (((),) if shared else ())
    widest = np.dtype(float) if dtype.kind == "f" else dtype  # Gymnasium's rewards are float64.
    scalars: set[type] = set()
    if () in shapes:
        scalars = {bool, dtype.type, widest.type}
        scalars |= {float, int} if dtype.kind == "f" else set()
    integers = range(0)
    if () in shapes and dtype.kind in "iu":
        integers = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    ndarray = np.ndarray
    # For one environment, a view without the batch axis saves NumPy a broadcast.
    direct = column[:, 0] if column.shape[1] == 1 else column
    batched, exact = column.shape[1:], direct.shape[1:]

    def put(value: Any) -> None:
        kind = type(value)
        if kind is ndarray:
            if value.dtype is dtype or value.dtype is widest:
                shape = value.shape
                if shape == batched:
                    column[clock.tick] = value
                    return
                if shape == exact:
                    direct[clock.tick] = value
                    return
        elif kind in scalars or (kind is int and value in integers):
            direct[clock.tick] = value
            return
        column[clock.tick] = conform(path, value, dtype, *shapes)

    return put
