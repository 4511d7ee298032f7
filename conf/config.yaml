# The keys and their defaults are dataclasses in src/rlx/config; `python -m rlx --help` lists them.
defaults:
  - schema
  - algorithm: grpo
  - policy: fsdp
  - generation: torch
  - env: math
  - cluster: local
  - site: null  # a file in sites/; cluster.site chooses one too
  - logger: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# rlx keeps its own run folder, so Hydra makes none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
  job:
    name: rlx
  callbacks:
    check_sweep:
      _target_: rlx.__main__.CheckSweep
