"""Copies fields out of packed rows, rebuilding frame stacks and restoring images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replayline.tables.layout import Rows
from replayline.tables.spec import Array, Frames, Image

Index = NDArray[np.int64]
Mask = NDArray[np.bool_]


def gather(rows: Rows, path: str, index: Index, keep: Mask | None = None) -> NDArray[Any]:
    """`rows[path][index]`, with zeros where `keep` is false."""
    field, offset = rows.dtype.fields[path][:2]  # type: ignore[index]
    if field.shape:  # As one opaque value, the field is copied with a single memcpy.
        values = rows.getfield(np.dtype(f"V{field.itemsize}"), offset)[index]
        values = values.view(field.base).reshape(index.shape + field.shape)
    else:
        values = rows[path][index]
    if keep is not None:
        values[~keep] = 0
    return values


def stack_frames(
    rows: Rows, path: str, leaf: Frames, index: Index, keep: Mask | None
) -> NDArray[Any]:
    back = np.arange(leaf.depth - 1, -1, -1)
    step = rows["step"][index][..., None]
    real = np.ones((*index.shape, leaf.depth), bool) if leaf.padding == "repeat" else back <= step
    if keep is not None:
        real &= keep[..., None]
    stacks = gather(rows, path, index[..., None] - np.minimum(back, step), real)
    if leaf.axis == 0:
        return stacks
    return np.ascontiguousarray(np.moveaxis(stacks, index.ndim, -1))


def gather_observation(
    rows: Rows, path: str, leaf: Array, index: Index, keep: Mask | None = None
) -> NDArray[Any]:
    if isinstance(leaf, Frames):
        return stack_frames(rows, path, leaf, index, keep)
    if not isinstance(leaf, Image):
        return gather(rows, path, index, keep)
    levels = gather(rows, path, index)
    image = np.random.default_rng().random(levels.shape, np.float32)
    image += levels
    image *= 2.0**-leaf.bits
    image -= 0.5
    if keep is not None:
        image[~keep] = 0
    return image
