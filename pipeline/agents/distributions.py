"""Stochastic policies over [N, size] network outputs. Zero noise gives the likeliest action."""

import math

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from numpy.typing import NDArray

from replayline.pipeline.agents import training
from replayline.pipeline.agents.networks import box_scale
from replayline.pipeline.agents.task import Task


class Categorical(tf.Module):
    """Discrete actions, from logits."""

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.size = int(space.n)

    def noise(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        return rng.gumbel(size=(count, self.size))

    def action(self, outputs: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return tf.argmax(outputs + noise, -1)

    def log_probability(self, outputs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return training.pick(tf.nn.log_softmax(outputs), tf.cast(action, tf.int32))

    def entropy(self, outputs: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.nn.softmax(outputs) * tf.nn.log_softmax(outputs), -1)


class Gaussian(tf.Module):
    """Continuous actions, from means in units that put the bounds at -1 and 1.

    Actions are stored unclipped, since that is what their probabilities belong to.
    """

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size, self._space = math.prod(space.shape), space
        self._centre, self._radius = map(np.ravel, box_scale(space))
        self.log_std = tf.Variable(tf.fill([self.size], -0.5))

    def noise(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        return rng.normal(size=(count, self.size))

    def action(self, outputs: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        action = (outputs + tf.exp(self.log_std) * noise) * self._radius + self._centre
        return tf.cast(tf.reshape(action, [-1, *self._space.shape]), self._space.dtype)

    def log_probability(self, outputs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(tf.cast(action, tf.float32), [-1, self.size])
        noise = ((flat - self._centre) / self._radius - outputs) * tf.exp(-self.log_std)
        return -tf.reduce_sum((tf.square(noise) + math.log(math.tau)) / 2 + self.log_std, -1)

    def entropy(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + math.log(math.tau * math.e) / 2)


def distribution_for(task: Task) -> Categorical | Gaussian:
    space = task.action_space
    if isinstance(space, spaces.Discrete):
        return Categorical(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Gaussian(space)
    raise ValueError(
        f"env {task.env_id!r}: this agent needs Discrete or float Box actions, not {space}"
    )
