"""A real Ray cluster of two nodes on this machine."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest


def add_node(cluster, name):
    """Jobs can tell by NODE_NAME where they run."""
    from repairgym.runs.cluster import starting_privately

    with starting_privately(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE_NAME", name)
        for folder in Path(__file__).parents[:2]:
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        return cluster.add_node(
            num_cpus=1, include_dashboard=False, include_log_monitor=False, no_monitor=True
        )


@contextmanager
def two_nodes():
    import ray
    from ray.cluster_utils import Cluster

    from repairgym.runs.cluster import connect

    cluster = Cluster(enable_token_auth=False)
    try:
        add_node(cluster, "first")
        add_node(cluster, "second")
        connect(cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
