"""This package is `cluster=slurm`. A submission freezes the run. In the job, a supervisor starts services and tasks."""
