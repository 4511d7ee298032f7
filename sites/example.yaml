# A site profile: what is true of one Slurm cluster, whatever the recipe. Copy it to sites/default.yaml.
account: my-team
partition: batch
partitions:  # with their time limits
  batch: 04:00:00
  interactive: 00:30:00
qos: normal
gpus_per_node: 8
gpu_memory_gb: 80  # of each GPU; a run that cannot fit is refused before it is queued
image: /shared/images/rlx.sqsh  # built from the Dockerfile
mounts: [/shared/huggingface:/huggingface]
setup:
  - export HF_HOME=/huggingface
sbatch:
  constraint: h100
