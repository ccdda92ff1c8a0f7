"""Real Atari frames from random play, recorded once and cached under build/."""

from collections.abc import Iterator
from pathlib import Path

import ale_py
import numpy as np
from ale_py import roms
from numpy.typing import NDArray
from PIL import Image

from benchmarks.workloads import EPISODE_LENGTH, Observation

Frames = NDArray[np.uint8]

_GAMES = ("pong", "space_invaders")
_FRAME_SKIP = 4
_CACHE = Path(__file__).parent.parent / "build" / "atari"


def stacked_episodes(seed: int) -> list[Frames]:
    """Episodes of channel-last stacks, oldest frame first, that total `EPISODE_LENGTH` steps."""
    recording = _recording(seed)
    depth = Observation.FRAME_STACK.shape[-1]
    episodes = []
    for frames in np.split(recording["gray"], recording["starts"][1:]):
        padded = np.pad(frames, [(depth - 1, 0), (0, 0), (0, 0)])
        episodes.append(np.stack([padded[i : i + len(frames)] for i in range(depth)], axis=-1))
    return episodes


def rgb_episode(seed: int) -> Frames:
    """One episode of `EPISODE_LENGTH` steps, which plays on when a game is over."""
    frames: Frames = _recording(seed)["rgb"][: EPISODE_LENGTH + 1]
    return frames


def _recording(seed: int) -> np.lib.npyio.NpzFile:
    path = _CACHE / f"{'-'.join(_GAMES)}-{EPISODE_LENGTH}-{seed}.npz"
    if not path.exists():
        gray, rgb, first = zip(*_play(seed), strict=True)
        _CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")  # An interrupted run leaves no broken cache.
        np.savez(partial, gray=gray, rgb=rgb, starts=np.flatnonzero(first))
        partial.replace(path)
    recording: np.lib.npyio.NpzFile = np.load(path)
    return recording


def _play(seed: int) -> Iterator[tuple[Frames, Frames, bool]]:
    """Yields each screen in both formats, and whether it starts a game."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", seed)
    ale.setInt("frame_skip", _FRAME_SKIP)
    rng = np.random.default_rng(seed)
    game = seed
    for step in range(EPISODE_LENGTH):
        if step == 0 or ale.game_over():
            rom = roms.get_rom_path(_GAMES[game % len(_GAMES)])
            assert rom is not None
            ale.loadROM(rom)
            actions = ale.getMinimalActionSet()
            game += 1
            yield *_screens(ale), True
        ale.act(actions[rng.integers(len(actions))])
        yield *_screens(ale), False


def _screens(ale: ale_py.ALEInterface) -> tuple[Frames, Frames]:
    screen = Image.fromarray(ale.getScreenRGB())
    gray = screen.convert("L").resize(list(Observation.FRAME_STACK.shape[:2]), Image.Resampling.BOX)
    rgb = screen.resize(list(Observation.RGB.shape[:2]), Image.Resampling.BOX)
    return np.asarray(gray), np.asarray(rgb)
