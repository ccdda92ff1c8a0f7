"""Agents that learn nothing, check all that they are given, and print a line of JSON as they go."""

import json
import time

import numpy as np
import tensorflow as tf

from replayline.pipeline.agents.base import Agent, Decision, Lesson
from replayline.pipeline.agents.training import to_numpy
from replayline.tables import Array, Prioritized, Segments, Table, Transitions
from tests.faults import environment


class OffPolicy(Agent):
    """Its weights are the number of updates and the time of the last, which each step records."""

    def __init__(self, task, settings, seed):
        super().__init__(task, settings, seed)
        self.table = self._table(task.spec(extras={"learned_at": Array((), "float64")}))
        self.weights = tf.Variable([0, 0], dtype=tf.float64)
        self.policy_variables = [self.weights]
        self._seed, self._slots = seed, None

    def _table(self, spec):
        window = Transitions(environment.N_STEP, environment.GAMMA)
        return self.make_table(window, spec, sampler=Prioritized(1.0), prefetch=1)

    def priority(self, batch):
        return np.ones(len(batch.reward))

    def act(self, observation, state, context):
        updates, learned_at = self.weights.numpy()
        if not context.greedy:
            assert updates == context.progress.learner_steps, "the weights are not their version's"
            if not np.array_equal(context.slots, self._slots):
                self._slots = context.slots
                seeds = [self._seed, *observation[:, environment.SEED].tolist()]
                print(json.dumps({"seeds": seeds, "slots": context.slots.tolist()}), flush=True)
        extras = {"learned_at": np.full(len(observation), learned_at)}
        return Decision(environment.policy(observation), extras=extras)

    def _check(self, batch):
        """Returns the batch's priorities: so low that each item is soon sampled once."""
        environment.check_transitions(batch)
        return np.full(len(batch.key), 1e-6)

    def learn(self, batch, progress):
        batch = to_numpy(batch)
        priorities = self._check(batch)
        assert self.weights.numpy()[0] == progress.learner_steps, "the counters and weights differ"
        self.weights.assign([progress.learner_steps + 1, time.monotonic()])
        actors, learned_at = batch.observation[..., environment.ACTOR], batch.extras["learned_at"]
        newest = {int(actor): learned_at[actors == actor].max() for actor in np.unique(actors)}
        line = {"update": progress.learner_steps, "at": time.monotonic(), "weights_of": newest}
        print(json.dumps(line), flush=True)
        return Lesson({}, priorities)


class OnPolicy(OffPolicy):
    priority = None

    def _table(self, spec):
        return Table("replay", Segments(4), spec, capacity=64, batch_size=self.settings.num_envs)

    def _check(self, batch):
        environment.check_steps(batch, np.ones(batch.reward.shape, int))
