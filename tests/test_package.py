"""The package as it is installed, and as earlier releases left things on disk."""

import ast
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from replayline.tables import Table
from tests.helpers import replayline

ROOT = Path(__file__).parent.parent
LAYERS = ["tables", "writers", "pipeline"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    imported = {
        node.module.split(".")[1]
        for file in (ROOT / layer).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("replayline.")
    }
    assert imported == set(LAYERS[: LAYERS.index(layer) + 1])


def test_wheel_holds_every_module_under_one_name(tmp_path):
    for name in LAYERS:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")}
    sources = [file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]
    assert packed == {f"replayline/{file.relative_to(ROOT)}" for file in sources}


def test_run_stored_by_version_1_still_opens(tmp_path):
    run_dir = shutil.copytree(ROOT / "tests/stored/version-1", tmp_path / "run")
    before = json.loads((run_dir / "summary.json").read_text())
    assert json.loads(replayline("evaluate", run_dir).stdout)["env_steps"] == before["env_steps"]
    replayline("train", "--resume", "--run-dir", run_dir, "--steps", 2 * before["env_steps"])
    assert (
        json.loads((run_dir / "summary.json").read_text())["learner_steps"]
        > before["learner_steps"]
    )


def test_replay_stored_by_version_1_decodes_the_same(tmp_path, replay_server):
    folder = shutil.copytree(
        ROOT / "tests/stored/version-1/checkpoints/replay-0", tmp_path / "replay"
    )
    (settings,) = folder.glob("*/tables.json")
    table = Table.from_json(json.dumps(json.loads(settings.read_text())["replay"]))
    batch = replay_server(table, checkpoint_dir=folder).read_back()
    # CartPole pays 1 a step, and its position moves by a fiftieth of its velocity.
    assert (batch.reward[batch.mask] == 1).all()
    position, velocity = batch.observation[..., 0], batch.observation[..., 1]
    moved = np.diff(position) - velocity[:, :-1] / 50
    np.testing.assert_allclose(moved[batch.mask[:, :-1]], 0, atol=1e-6)
    assert batch.mask.sum() >= 200
