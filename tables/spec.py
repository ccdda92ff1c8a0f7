"""What one step holds."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from replayline.tables import nest

MAX_FIELDS = 10_000


@dataclasses.dataclass(frozen=True)
class Array:
    """A field that is stored as it is.

    `low` and `high` are inclusive bounds. Only random actions in absorbing states use them.
    """

    shape: tuple[int, ...] = ()
    dtype: Any = "float32"
    _: dataclasses.KW_ONLY
    low: Any = None
    high: Any = None

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype)
        if dtype.kind not in "biufc":
            raise ValueError(f"dtype must be boolean or numeric, not {dtype}")
        shape = tuple(int(size) for size in np.atleast_1d(self.shape))
        if any(size < 1 for size in shape):
            raise ValueError(f"shape must have only positive sizes, not {shape}")
        object.__setattr__(self, "dtype", dtype.name)  # The name leaves out the byte order.
        object.__setattr__(self, "shape", shape)
        for bound in ("low", "high"):
            object.__setattr__(self, bound, np.asarray(getattr(self, bound)).tolist())

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.stored_shape) * int(np.dtype(self.dtype).itemsize)


@dataclasses.dataclass(frozen=True)
class Frames(Array):
    """An observation that stacks the latest frames along `axis`, oldest first.

    Each frame is stored once. Before an episode has enough frames the stack is filled with zeros,
    or by repeating the first frame as Gymnasium's FrameStackObservation does.
    """

    dtype: Any = "uint8"
    _: dataclasses.KW_ONLY
    axis: Literal[0, -1] = 0
    padding: Literal["repeat", "zero"] = "repeat"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shape:
            raise ValueError("shape must include the axis along which frames are stacked")
        if self.axis not in (0, -1):
            raise ValueError(f"axis must be 0 or -1, not {self.axis!r}")
        if self.padding not in ("repeat", "zero"):
            raise ValueError(f"padding must be 'repeat' or 'zero', not {self.padding!r}")

    @property
    def depth(self) -> int:
        return self.shape[self.axis]

    @property
    def fills_word(self) -> bool:
        """Whether a pixel's stack is four adjacent bytes, which can be handled as one integer."""
        return self.axis == -1 and self.depth == 4 and self.dtype == "uint8"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.axis == 0 else self.shape[:-1]


@dataclasses.dataclass(frozen=True)
class Image(Array):
    """uint8 pixels, stored at `bits` bits and read as float32 in [-0.5, 0.5] with noise."""

    dtype: Any = "uint8"
    _: dataclasses.KW_ONLY
    bits: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype != "uint8":
            raise ValueError(f"dtype of an Image must be uint8, not {self.dtype}")
        if self.bits not in range(1, 9):
            raise ValueError(f"bits must be from 1 to 8, not {self.bits!r}")


_LEAVES = {leaf.__name__: leaf for leaf in (Array, Frames, Image)}
_PARTS = ("observation", "action", "reward", "extras", "state")


def _as_leaf(path: str, value: Any) -> Array:
    if type(value) in (Frames, Image) and not path.startswith("observation"):
        raise ValueError(f"{path}: {type(value).__name__} is for observations only")
    if isinstance(value, Array):
        return value
    try:
        dtype = getattr(value.dtype, "as_numpy_dtype", value.dtype)
        return Array(tuple(value.shape), dtype)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: needs a fixed shape and a numeric dtype ({error})") from None


@dataclasses.dataclass(frozen=True)
class Spec:
    """The fields of a step. Each is any nest of dicts and tuples, except the reward.

    A leaf is an `Array`, `Frames` or `Image`, or anything with a shape and a dtype. `state` is the
    recurrent state from before the step's observation was consumed. It is stored where a window
    starts, or at every step with `state_every_step`.
    """

    observation: Any
    action: Any
    reward: Any = Array()
    extras: Any = ()
    state: Any = ()
    state_every_step: bool = False

    def __post_init__(self) -> None:
        for part in _PARTS:
            object.__setattr__(self, part, nest.map_leaves(_as_leaf, getattr(self, part), part))
        if not isinstance(self.reward, Array):
            raise ValueError("reward: must be one array, which may be a vector")
        if not self.fields("observation"):
            raise ValueError("observation: needs at least one field")
        if (count := len(self.fields(*_PARTS))) > MAX_FIELDS:
            raise ValueError(f"the spec has {count} fields, and the limit is {MAX_FIELDS}")

    def fields(self, *parts: str) -> dict[str, Array]:
        """The leaves of the named parts, by path."""
        return {
            path: leaf
            for part in parts
            for path, leaf in nest.leaves(getattr(self, part), part).items()
        }

    def to_json(self) -> dict[str, Any]:
        def describe(leaf: Array) -> list[Any]:
            return [type(leaf).__name__, dataclasses.asdict(leaf)]

        parts = {part: nest.to_json(getattr(self, part), describe) for part in _PARTS}
        return {**parts, "state_every_step": self.state_every_step}

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> "Spec":
        parts = {
            part: nest.from_json(described[part], lambda leaf: _LEAVES[leaf[0]](**leaf[1]))
            for part in _PARTS
        }
        return cls(**parts, state_every_step=described["state_every_step"])
