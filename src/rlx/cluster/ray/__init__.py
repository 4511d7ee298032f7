"""`cluster=ray`: nodes of a Ray cluster, which rlx starts on this machine or joins by its address.

Ranks and rollout workers are actors. An engine is an actor that keeps a child, which may run another Python.
"""

from rlx.cluster.ray.cluster import RayCluster

__all__ = ["RayCluster"]
