"""Fills a table from a Minari dataset, then reads it offline: python from_minari.py DATASET_ID"""

import sys

import minari

from replayline.pipeline import Reader
from replayline.tables import Server, Transitions
from replayline.writers.minari import fill, table_for

dataset = minari.load_dataset(sys.argv[1])
# To go on online afterwards, add a larger capacity and samples_per_insert.
with Server(table_for(dataset, Transitions(n_step=3))) as server:
    print(fill(server.address, dataset))
    with Reader(server.address) as reader:
        means = [next(reader).reward.mean() for _ in range(1000)]
print(f"mean 3-step reward {sum(means) / len(means):.2f}")
