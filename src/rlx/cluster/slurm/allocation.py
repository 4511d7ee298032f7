"""This module gives the cluster that a run sees inside its job."""

import os
from dataclasses import replace

from rlx.cluster.base import Cluster
from rlx.cluster.local import LocalCluster
from rlx.cluster.slurm.job import HEAD
from rlx.config.clusters import ClusterConfig


def allocation(settings: ClusterConfig) -> Cluster:
    if settings.nodes == 1:  # which has no use for Ray
        return LocalCluster(settings)
    from rlx.cluster.ray import RayCluster  # it imports Ray

    return RayCluster(replace(settings, address=os.environ[HEAD]), nodes_are_joining=True)
