"""cpprb, a buffer with no server, as the limit for sampling transitions."""

from collections.abc import Callable
from itertools import islice

import cpprb
import numpy as np

from benchmarks.experience import Experience
from benchmarks.workloads import DISCOUNT, PRIORITY_EXPONENT, Workload

CPPRB = "cpprb"
CPPRB_UPDATING = "cpprb + update"


def samplers(
    workload: Workload, experience: Experience, num_envs: int
) -> dict[str, Callable[[], object]]:
    """Fills a buffer, and returns calls that draw a batch without and with re-prioritizing."""
    frame = {"shape": workload.observation.shape, "dtype": workload.observation.dtype}
    fields = {"obs": frame, "act": {"dtype": np.int32}, "rew": {}, "gamma": {}, "next_obs": frame}
    buffer = cpprb.PrioritizedReplayBuffer(workload.fill_steps, fields, alpha=PRIORITY_EXPONENT)
    # cpprb sums n-step rewards on the way in, so one-step rows cost the same to sample.
    for tick in islice(experience, workload.fill_steps // num_envs):
        buffer.add(
            obs=tick.observation,
            act=tick.action,
            rew=tick.reward,
            gamma=DISCOUNT * ~tick.terminated,
            next_obs=tick.next_observation,
        )
    priorities = np.random.default_rng(0).uniform(0.1, 1, workload.batch_size)

    def sample_and_update() -> None:
        buffer.update_priorities(buffer.sample(workload.batch_size)["indexes"], priorities)

    return {CPPRB: lambda: buffer.sample(workload.batch_size), CPPRB_UPDATING: sample_and_update}
