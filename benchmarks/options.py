"""The part of the benchmarks that a run covers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    only: str = ""
    contenders: tuple[str, ...] = ()  # Empty for all.
    envs: tuple[int, ...] = (1, 16)
    repeats: int = 3

    def selects(self, benchmark: str) -> bool:
        return self.only.lower() in benchmark.lower()

    def enters(self, contender: str) -> bool:
        return not self.contenders or contender in self.contenders

    @property
    def is_full(self) -> bool:
        """Whether nothing is left out, and the repeats are no fewer than by default."""
        return self == Options(repeats=max(self.repeats, Options.repeats))
