"""Your own network and your own agent, for `train`, `serve`, `actor` and `learner`.

From this folder:

    replayline train --config own_network.toml
    replayline train --config own_agent.toml --actors 2
"""

from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from replayline.pipeline.agents import training
from replayline.pipeline.agents.base import Agent, Context, Decision, Lesson, Progress
from replayline.pipeline.agents.networks import QNetwork
from replayline.pipeline.agents.settings import Positive, Settings
from replayline.pipeline.agents.task import Task
from replayline.tables import TransitionBatch, Transitions


def wide_torso(observation_space: spaces.Box) -> tf.keras.Model:
    """Maps a batch of observations to features, in any built-in agent."""
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Dense(256), layers.LayerNormalization(), layers.ReLU()])


class SoftQSettings(Settings):
    temperature: Positive = 0.1


class SoftQ(Agent[SoftQSettings]):
    """Soft Q-learning: acts by a softmax over its values."""

    Settings = SoftQSettings

    def __init__(self, task: Task, settings: SoftQSettings, seed: int) -> None:
        super().__init__(task, settings, seed)
        self.table = self.make_table(Transitions(3, settings.gamma), task.spec())
        self.online, self.target = QNetwork(task, settings), QNetwork(task, settings)
        self.policy_variables = self.online.variables
        self.optimizer = training.Optimizer(self.online.variables, self.target.variables, 50)
        self._q = training.compiled(self.online.call, task)
        self._update = training.compiled(self._minimize, task)

    def act(self, observation: Any, state: Any, context: Context) -> Decision:
        logits = self._q(observation).numpy() / self.settings.temperature
        noise = 0 if context.greedy else self.rng.gumbel(size=logits.shape)
        return Decision(np.argmax(logits + noise, axis=1))

    def _minimize(self, batch: TransitionBatch, learning_rate: tf.Tensor) -> tf.Tensor:
        temperature = self.settings.temperature
        value = temperature * tf.reduce_logsumexp(
            self.target(batch.next_observation) / temperature, 1
        )
        with tf.GradientTape() as tape:
            q = training.pick(self.online(batch.observation), batch.action)
            loss = tf.reduce_mean(tf.square(batch.reward + batch.discount * value - q))
        self.optimizer.step(tape, loss, learning_rate)
        return loss

    def learn(self, batch: TransitionBatch, progress: Progress) -> Lesson:
        learning_rate = training.decayed(self.settings.learning_rate, progress)
        return Lesson({"loss": self._update(batch, learning_rate)})
