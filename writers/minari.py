"""Fills a table from a Minari dataset, as `minari.load_dataset` returns it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tree

from replayline.tables import Client, Table, spec_from_spaces
from replayline.tables.windows import Window
from replayline.writers.writer import Writer, WriterCounts


def _rows(dataset: Any, window: Window) -> int:
    """The dataset's size in the units of a table's `capacity`."""
    metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
    geometry = window.geometry
    windows = geometry.count([int(episode["total_steps"]) for episode in metadata])
    return windows * geometry.period if geometry.edge == "hold" else windows


def table_for(dataset: Any, window: Window, name: str = "replay", **options: Any) -> Table:
    """A table that takes the whole dataset without waiting. `options` are `Table`'s.

    Leave out `samples_per_insert` to train offline. With it, the ratio applies only to what
    actors write afterwards.
    """
    rows = _rows(dataset, window)
    spec = spec_from_spaces(dataset.observation_space, dataset.action_space)
    table = Table(name, window, spec, capacity=options.pop("capacity", rows), **options)
    if table.capacity < rows:
        raise ValueError(f"capacity {table.capacity} is below the dataset's {rows}")
    if table.samples_per_insert is None:
        return table
    return dataclasses.replace(table, min_size=max(table.min_size, rows))  # These go in freely.


def fill(address: str | Sequence[str], dataset: Any, table: str | None = None) -> WriterCounts:
    """Writes every episode. Refuses at once if a rate limiter would stop it part-way."""
    with Client(address) as client:
        for found in client.tables(None if table is None else [table]):
            needed = found.stored_items(_rows(dataset, found.window))
            room = sum(status.can_insert for status in client.statuses(found).values())
            if room < needed:
                raise ValueError(
                    f"the limiter of table {found.name!r} would take only {room} of the dataset's "
                    f"{needed} items before some are sampled; make the table with table_for"
                )
    with Writer(address, table) as writer:
        for episode in dataset.iterate_episodes():
            observations, actions = _by_step(episode.observations), _by_step(episode.actions)
            outcomes = zip(episode.rewards, episode.terminations, episode.truncations, strict=True)
            for t, (reward, terminated, truncated) in enumerate(outcomes):
                truncated = truncated or t == len(actions) - 1  # A recording may just stop.
                writer.append(
                    observations[t], actions[t], reward, terminated, truncated, observations[t + 1]
                )
    return writer.counts


def _by_step(columns: Any) -> Any:
    if not tree.is_nested(columns):
        return columns
    return [tree.unflatten_as(columns, step) for step in zip(*tree.flatten(columns), strict=True)]
