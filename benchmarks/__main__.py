"""The command line: runs every family of benchmarks and reports the results."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from benchmarks import (
    acme_adders,
    agents,
    chart,
    checkpoints,
    fed_learner,
    replay,
    report,
    returns,
    scaling,
    start_up,
)
from benchmarks.logs import drop_native_logs
from benchmarks.options import Options
from benchmarks.results import Result, save

FAMILIES: tuple[Callable[[Options], Iterable[Result]], ...] = (
    replay.run,
    acme_adders.run,
    agents.run,
    fed_learner.run,
    scaling.run,
    returns.run,
    checkpoints.run,
    start_up.run,
)
RESULTS = Path(__file__).with_name("results.json")
CHART = RESULTS.parent.parent / "docs" / "ratios.png"


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name contains this.")] = "",
    contenders: Annotated[
        str, typer.Option(help=f"Some of {','.join(replay.NAMES)}, with commas between.")
    ] = "",
    envs: Annotated[
        int | None, typer.Option(min=1, max=16, help="One number of environments, not 1 and 16.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1)] = Options.repeats,
) -> None:
    """Compare replayline with its peers. Only a full run writes benchmarks/results.json."""
    names = tuple(contenders.split(",")) if contenders else ()
    if not set(names) <= set(replay.NAMES):
        raise typer.BadParameter(f"choose from {','.join(replay.NAMES)}", param_hint="--contenders")
    options = Options(only, names, (envs,) if envs else Options.envs, repeats)

    drop_native_logs()
    progress = Console(stderr=True)
    results = []
    for family in FAMILIES:
        for result in family(options):
            progress.print(result.name, style="dim", highlight=False)
            results.append(result)
    if not results:
        raise typer.BadParameter("no workload has that in its name", param_hint="--only")

    console = Console()
    if not console.is_terminal:
        console.width = 170  # A log has no edge to wrap at.
    console.print(report.table(results))
    if options.is_full:
        save(results, RESULTS)
        chart.draw(results, CHART)


if __name__ == "__main__":
    typer.run(main)
