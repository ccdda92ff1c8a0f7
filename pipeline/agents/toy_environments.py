"""Small environments that each test one ability of an agent."""

from typing import Any

import gymnasium
from gymnasium import spaces

_Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Recall(gymnasium.Env[Any, Any]):
    """Shows one of `cues` cues, and `delay` steps later pays 1 for naming it.

    Without memory the best mean return is `1 / cues`.
    """

    def __init__(self, cues: int = 4, delay: int = 12) -> None:
        self.observation_space = spaces.Dict(
            cue=spaces.Discrete(cues + 1), asked=spaces.Discrete(2)
        )
        self.action_space = spaces.Discrete(cues)
        self._cues, self._delay = cues, delay

    def _observe(self) -> dict[str, int]:
        cue = self._cue if self._step == 0 else self._cues
        return {"cue": cue, "asked": int(self._step == self._delay)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._step = int(self.np_random.integers(self._cues)), 0
        return self._observe(), {}

    def step(self, action: Any) -> _Step:
        asked = self._step == self._delay
        self._step += 1
        return self._observe(), float(asked and action == self._cue), asked, False, {}


def register() -> None:
    for environment in (Recall,):
        env_id = f"replayline/{environment.__name__}-v0"
        if env_id not in gymnasium.registry:
            gymnasium.register(env_id, f"{__name__}:{environment.__name__}")
