"""Results as a table for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from rich import box
from rich.table import Table

from benchmarks.results import Result


def table(results: Iterable[Result]) -> Table:
    rows = Table(box=box.SIMPLE_HEAD, caption="Medians, ± half the range of the repeats")
    for heading in ("Benchmark", "Unit"):
        rows.add_column(heading)
    for heading in ("Ours", "Peers", "Ratio", "Target", "In-process limit"):
        rows.add_column(heading, justify="right")
    for result in results:
        rows.add_row(
            result.name,
            result.unit,
            _figure(result.ours),
            _figures(result.peers),
            _ratio(result),
            f"{result.target:g}x",
            _figures(result.limits),
        )
    return rows


def _ratio(result: Result) -> str:
    if result.ratio is None:
        return "-"
    if result.ratio >= result.target:
        return f"[green]{result.ratio:.2f}x"
    return f"[red]missed {result.ratio:.2f}x"


def _figures(figures: Mapping[str, Sequence[float]]) -> str:
    return "\n".join(f"{name} {_figure(values)}" for name, values in figures.items())


def _figure(values: Sequence[float]) -> str:
    if not values:
        return "-"
    middle = median(values)
    text = f"{middle:,.0f}" if middle >= 100 else f"{middle:.3g}"
    if len(values) == 1:
        return text
    return f"{text} ±{(max(values) - min(values)) / 2 / middle:.0%}"
