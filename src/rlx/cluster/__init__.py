"""Where a run's processes go: the driver's own process, child processes, or the nodes of Ray and Slurm."""
