"""A row of results, the same for every family of benchmarks."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median


@dataclass(frozen=True, kw_only=True)
class Result:
    """Each figure is a list with a value for each repeat, empty if it was not measured."""

    name: str
    unit: str
    ours: Sequence[float]
    peers: Mapping[str, Sequence[float]]
    target: float
    lower_is_better: bool = False
    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)  # Shown, not compared.

    @property
    def peer(self) -> float | None:
        """The median of the better peer."""
        best = min if self.lower_is_better else max
        return best((median(values) for values in self.peers.values()), default=None)

    @property
    def ratio(self) -> float | None:
        """How many times better ours is than the better peer."""
        if not self.ours or self.peer is None:
            return None
        ours = median(self.ours)
        return self.peer / ours if self.lower_is_better else ours / self.peer


def save(results: Iterable[Result], path: Path) -> None:
    """Writes the rows that compare ours with a peer."""
    rows = [
        {
            "name": result.name,
            "ours": _round(median(result.ours)),
            "peer": _round(result.peer),
            "ratio": _round(result.ratio),
            "target": result.target,
        }
        for result in results
        if result.peer is not None and result.ratio is not None
    ]
    path.write_text(json.dumps(rows, indent=2) + "\n")


def _round(value: float) -> float:
    return float(f"{value:.4g}")
