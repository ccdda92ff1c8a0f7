"""Your own TensorFlow learner and actor loop: n-step DQN on CartPole."""

import gymnasium
import numpy as np
import tensorflow as tf

from replayline.pipeline import Reader
from replayline.tables import (
    Prioritized,
    Server,
    Table,
    TransitionBatch,
    Transitions,
    spec_from_spaces,
)
from replayline.writers import Recorder, Writer

envs = gymnasium.make_vec("CartPole-v1", num_envs=16, vectorization_mode="sync")
spec = spec_from_spaces(envs.single_observation_space, envs.single_action_space)
table = Table(
    "replay",
    Transitions(n_step=5),
    spec,
    sampler=Prioritized(),
    min_size=1000,
    samples_per_insert=16,
)
network = tf.keras.Sequential([tf.keras.layers.Dense(128, "relu"), tf.keras.layers.Dense(2)])
optimizer, policy = tf.keras.optimizers.Adam(3e-3), tf.function(network)


@tf.function(jit_compile=True)
def learn(batch: TransitionBatch) -> tf.Tensor:
    target = batch.reward + batch.discount * tf.reduce_max(network(batch.next_observation), 1)
    with tf.GradientTape() as tape:
        error = target - tf.gather(network(batch.observation), batch.action, batch_dims=1)
        loss = tf.reduce_mean(batch.weight * error**2)
    optimizer.minimize(loss, network.trainable_variables, tape=tape)
    return tf.abs(error)


with (
    Server(table) as server,
    Reader(server.address) as reader,
    Writer(server.address, num_envs=16) as writer,
):
    recorder, batches, rng = Recorder(envs, writer), iter(reader.dataset), np.random.default_rng()
    for _ in range(1500):
        greedy = np.argmax(policy(recorder.observation), 1)
        recorder.step(np.where(rng.random(16) < 0.1, envs.action_space.sample(), greedy))
        for _ in range(reader.due(writer)):
            batch = next(batches)
            reader.update_priorities(batch.key, learn(batch))
    print("mean episode length", writer.counts.steps // writer.counts.episodes)
