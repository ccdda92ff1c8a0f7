"""The replay rows of a full run, as one picture."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Result

_PANELS = {
    "write": "Writing",
    "sample (tf.data)": "Sampling",
    "server memory": "Less server memory",
}


def draw(results: Iterable[Result], path: Path) -> None:
    rows = {result.name: result for result in results if ", 16 envs: " in result.name}
    workloads = list(dict.fromkeys(name.split(", 16 envs")[0] for name in rows))[::-1]
    figure = Figure((10, 4), layout="constrained")
    for panel, (path_name, title) in zip(
        figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True
    ):
        for place, workload in enumerate(workloads):
            if (row := rows.get(f"{workload}, 16 envs: {path_name}")) and row.ratio:
                panel.barh(place, row.ratio - 1, left=1, color="#2b6cb0")
                panel.plot(
                    row.target, place, "|", color="#dd6b20", markersize=16, markeredgewidth=2
                )
                panel.text(
                    1.1 * max(row.ratio, row.target), place, f"{row.ratio:.1f}x", va="center"
                )
        panel.set(title=title, xscale="log", xlim=(0.7, 200), yticks=range(len(workloads)))
        panel.set_yticklabels(workloads)
        panel.set_xticks([1, 10, 100], ["1x", "10x", "100x"])
    figure.supxlabel(
        "Ratio to the better peer, with 16 environments. Orange marks the target.", size=10
    )
    figure.savefig(path, dpi=110)
