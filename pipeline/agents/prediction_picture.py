"""Draws a world model's open-loop predictions beside the truth."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

_EXAMPLES, _MAX_FEATURES, _MAX_FRAMES = 3, 6, 16


def _frames(truth: NDArray[Any], predicted: NDArray[Any]) -> Figure:
    horizon, examples = predicted.shape[:2]
    steps = np.unique(np.linspace(0, horizon, _MAX_FRAMES).round().astype(int))
    figure = Figure((0.9 * len(steps) + 0.3, 1.8 * examples + 0.3), layout="constrained")
    panels = figure.subplots(2 * examples, len(steps), squeeze=False)
    for (row, column), panel in np.ndenumerate(panels):
        (example, is_prediction), step = divmod(row, 2), steps[column]
        panel.set(xticks=[], yticks=[], frame_on=False)
        if step or not is_prediction:
            frame = predicted[step - 1] if is_prediction else truth[step - horizon - 1]
            panel.imshow(np.clip(frame[example] + 0.5, 0, 1), cmap="gray", vmin=0, vmax=1)
        if row == 0:
            panel.set_title(f"+{step}" if step else "last seen", fontsize=10)
        if column == 0:
            panel.set_ylabel("prediction" if is_prediction else "truth")
    return figure


def _curves(truth: NDArray[Any], predicted: NDArray[Any]) -> Figure:
    horizon, examples, features = predicted[..., :_MAX_FEATURES].shape
    steps = np.arange(horizon - len(truth), horizon) + 1
    figure = Figure((3.2 * examples, 1.7 * features + 0.8), layout="constrained")
    panels = figure.subplots(features, examples, sharex=True, sharey="row", squeeze=False)
    for (feature, example), panel in np.ndenumerate(panels):
        panel.plot(steps, truth[:, example, feature], label="truth")
        panel.plot(steps[-horizon:], predicted[:, example, feature], ".--", label="prediction")
        panel.set(xlabel="Steps after the last seen", ylabel=f"Feature {feature}")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.label_outer()
    figure.legend(handles=panels[0, 0].lines, loc="outside upper center", ncols=2, frameon=False)
    return figure


def save_picture(truth: NDArray[Any], predicted: NDArray[Any], path: Path) -> None:
    """Both are [T, B, ...] and end together: `truth` begins with what the model saw."""
    draw = _curves if truth.ndim == 3 else _frames
    draw(truth[:, :_EXAMPLES], predicted[:, :_EXAMPLES]).savefig(path, dpi=100)
