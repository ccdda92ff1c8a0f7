"""What an item is: a window over one environment's stream of steps.

The four kinds are settings of one engine, which sees only their `Geometry`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic
from pydantic.dataclasses import dataclass

from replayline.tables import batches

MAX_STEPS = 1_000_000

Steps = Annotated[int, pydantic.Field(ge=1, le=MAX_STEPS)]
Lookahead = Annotated[int, pydantic.Field(ge=1, le=1000)]
Gamma = Annotated[float, pydantic.Field(ge=0, le=1)]
STRICT = pydantic.ConfigDict(extra="forbid")


class Geometry(NamedTuple):
    """The shape of a window, and what it does at an episode's edge.

    `edge` is one of:
        "stop": windows end with the episode, and none is sent that adds no trained step.
        "hold": windows wait for the episode's end, and one starts every period up to it.
        "cross": windows run on into the next episode.
    """

    burn_in: int
    length: int
    lookahead: int
    period: int
    edge: Literal["stop", "hold", "cross"]

    @property
    def positions(self) -> int:
        return self.burn_in + self.length + self.lookahead

    def count(self, episode_lengths: Sequence[int]) -> int:
        """How many windows these episodes give, one after the other."""
        if self.edge == "cross":
            return max(0, (sum(episode_lengths) - self.length) // self.period + 1)
        covered = self.length if self.edge == "stop" else self.period
        return sum(1 + math.ceil(max(0, n - covered) / self.period) for n in episode_lengths)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Window:
    """`reward_clip` is "sign" or a (low, high) range, and applies before any sum."""

    batch_type: ClassVar[Any]
    reward_clip: Literal["sign"] | tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.reward_clip, tuple) and not self.reward_clip[0] < self.reward_clip[1]:
            raise ValueError(f"reward_clip must be (low, high), not {self.reward_clip}")
        _, length, _, period, _ = self.geometry
        if period > length:
            raise ValueError(f"period {period} is above length {length}, so steps would be skipped")

    @property
    def geometry(self) -> Geometry:
        raise NotImplementedError

    @property
    def rows_per_item(self) -> int:
        """How many rows of a batch one Reverb item fills."""
        return 1


@dataclass(frozen=True, config=STRICT)
class Transitions(Window):
    """One n-step transition from every step.

        step     0 1 2 3 4 F      F: the final observation
        item 0   T - - b          T: trained, -: reward only, b: bootstrap observation
        item 1     T - - b
        item 4           T b

    `bundle` transitions of different environments travel as one item, and share its priority.
    """

    batch_type = batches.TransitionBatch
    n_step: Lookahead = 1
    gamma: Gamma = 0.99
    bundle: Annotated[int, pydantic.Field(ge=1, le=4096)] = 1

    @property
    def geometry(self) -> Geometry:
        return Geometry(0, 1, self.n_step, 1, "stop")

    @property
    def rows_per_item(self) -> int:
        return self.bundle


@dataclass(frozen=True, config=STRICT)
class Sequences(Window):
    """Overlapping sequences. With length 4, burn_in 2, period 2 and n_step 1:

        step         0 1 2 3 4 5 6 F        F: the final observation
        item 0   . . T T T T l              b: burn-in, T: trained, l: lookahead, .: padding
        item 1       b b T T T T l
        item 2           b b T T T F .

    Give the distance between windows as `period` or as `overlap`; the default is no overlap.
    """

    batch_type = batches.SequenceBatch
    length: Steps = 80
    burn_in: Annotated[int, pydantic.Field(ge=0, le=MAX_STEPS)] = 0
    period: Steps | None = None
    n_step: Lookahead = 1
    gamma: Gamma = 0.99
    overlap: pydantic.NonNegativeInt | None = None

    def __post_init__(self) -> None:
        if self.overlap is not None and self.period is not None:
            raise ValueError("give period or overlap, not both")
        if (self.overlap or 0) >= self.length:
            raise ValueError(f"overlap {self.overlap} must be shorter than length {self.length}")
        super().__post_init__()

    @property
    def geometry(self) -> Geometry:
        period = self.period or self.length - (self.overlap or 0)
        return Geometry(self.burn_in, self.length, self.n_step, period, "stop")


@dataclass(frozen=True, config=STRICT)
class Episodes(Window):
    """Finished episodes, sampled as chunks: first an episode uniformly, then a start.

        step      0 1 2 3 F          F: the final observation
        start 0   T T T T
        start 2       T T a a        a: absorbing after a termination, masked after a truncation

    A table's sizes count steps. Reverb spends about 1 kB on each item, so `starts_per_item` above
    1 saves memory. Sampling stays exact; an episode then counts as a multiple of that many steps.
    """

    batch_type = batches.ChunkBatch
    length: Steps = 50
    absorbing_action: Literal["last", "random"] = "last"
    max_steps: Steps = 100_000
    starts_per_item: Steps = 1

    @property
    def geometry(self) -> Geometry:
        return Geometry(0, self.length + self.starts_per_item - 1, 1, self.starts_per_item, "hold")


@dataclass(frozen=True, config=STRICT)
class Segments(Window):
    """Fixed-length runs of one environment's steps, across episode ends. With length 4:

    step     0 1 2|0 1 2 3 4|0      |: an episode's end
    item 0   T T T T
    item 1           T T T T
    """

    batch_type = batches.SegmentBatch
    length: Steps = 128
    period: Steps | None = None

    @property
    def geometry(self) -> Geometry:
        return Geometry(0, self.length, 1, self.period or self.length, "cross")
