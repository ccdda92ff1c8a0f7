"""Copies fields out of packed rows, rebuilding frame stacks and restoring images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replayline.tables import buffers
from replayline.tables.layout import Rows
from replayline.tables.spec import Array, Frames, Image

Index = NDArray[np.int64]
Mask = NDArray[np.bool_]

_TILE_BYTES = 3 * 2**18  # Large outputs are made piece by piece, so that temporaries stay in cache.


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


def _tiles(index: Index, value_bytes: int) -> Iterator[Any]:
    """Splits `index` into vectors. A matrix is cut along time, where rows tend to be adjacent."""
    size = max(1, _TILE_BYTES // value_bytes)
    if index.ndim == 1:
        return (slice(start, start + size) for start in range(0, len(index), size))
    adjacent = [np.count_nonzero(np.diff(index, axis=axis) == 1) for axis in (0, 1)]
    time_axis = int(adjacent[1] >= adjacent[0])
    return (
        (item, slice(start, start + size)) if time_axis else (slice(start, start + size), item)
        for item in range(index.shape[1 - time_axis])
        for start in range(0, index.shape[time_axis], size)
    )


def _interleave_four(frames: NDArray[np.uint8], apart: int, out: NDArray[Any]) -> None:
    """`out[i, ..., k] = frames[i + k * apart]`, several times faster than a strided copy.

    Widening to uint32 leaves three zero bytes after each pixel. A view that starts one byte early
    has the pixel in the next slot, so two ORs of shifted views fill all four.
    """
    wide = frames.astype("<u4").reshape(-1).view(np.uint8)
    step = apart * len(wide) // len(frames)
    pairs = wide[:-step] | wide[step - 1 : -1]
    first, second = (pairs[start:][: out.size] for start in (0, 2 * step - 2))
    # Each shift drags in the zero bytes that end the frame before, which change nothing.
    np.bitwise_or(first.reshape(out.shape), second.reshape(out.shape), out=out)


def _stack_frames(rows: Rows, path: str, leaf: Frames, index: Index, keep: Mask | None) -> Any:
    back = np.arange(leaf.depth - 1, -1, -1)
    step = gather(rows, "step", index)[..., None]
    real = np.ones((*index.shape, leaf.depth), bool) if leaf.padding == "repeat" else back <= step
    if keep is not None:
        real &= keep[..., None]
    sources = np.where(real, index[..., None] - np.minimum(back, step), -1)
    stacks = buffers.empty(index.shape + leaf.shape, leaf.dtype)
    for tile in _tiles(index, leaf.depth * leaf.stored_bytes):
        source, out = sources[tile], stacks[tile]
        if not leaf.fills_word:
            frames = gather(rows, path, source, source >= 0)
            out[:] = frames if leaf.axis == 0 else np.moveaxis(frames, 1, -1)
            continue
        sliding = (source[1:, :-1] == source[:-1, 1:]).all()  # Then each frame is widened once.
        source = np.append(source[0], source[1:, -1]) if sliding else source.T.ravel()
        frames = gather(rows, path, source, source >= 0)
        _interleave_four(frames, 1 if sliding else len(out), out)
    return stacks


def _gather_large(rows: Rows, path: str, leaf: Array, index: Index, keep: Mask | None) -> Any:
    values, column = buffers.empty(index.shape + leaf.shape, leaf.dtype), rows[path]
    for tile in _tiles(index, leaf.stored_bytes):
        part = index[tile].tolist()
        run = part == list(range(part[0], part[0] + len(part)))
        values[tile] = column[part[0] : part[-1] + 1] if run else gather(rows, path, index[tile])
    if keep is not None:
        values[~keep] = 0
    return values


def gather_observation(
    rows: Rows, path: str, leaf: Array, index: Index, keep: Mask | None = None
) -> Any:
    if isinstance(leaf, Frames):
        return _stack_frames(rows, path, leaf, index, keep)
    if isinstance(leaf, Image):
        image = buffers.empty(index.shape + leaf.shape, np.float32)
        np.random.default_rng().random(dtype=np.float32, out=image)
        image += gather(rows, path, index)
        image *= 2.0**-leaf.bits
        image -= 0.5
        if keep is not None:
            image[~keep] = 0
        return image
    if index.size * leaf.stored_bytes >= buffers.LARGE_BYTES:
        return _gather_large(rows, path, leaf, index, keep)
    return gather(rows, path, index, keep)
