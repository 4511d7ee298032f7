model:
  name: base_model
  dtype: auto
  max_seq_len: null
  tokenizer: null
  chat_template: null
  chat_template_kwargs: {}
  config_overrides: {}
  trust_remote_code: false
  masked: false
  mask_token: null
  block_causal: false
  lora:
    rank: 0
    alpha: null
    targets: []
data:
  train: train.jsonl
  validation: null
  validation_fraction: 0.0
  prompt_key: null
  answer_key: null
  prompt_template: null
  system_prompt: null
  shuffle: true
  sources: {}
optim:
  lr: 1.0e-06
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_steps: 0
  schedule: constant
  min_lr_ratio: 0.0
rollout:
  max_turns: 64
  timeout: 600.0
  retries: 1
  max_failed_groups: 8
  failure_reward: null
endpoint:
  host: 127.0.0.1
  port: 0
  max_request_mb: 32
validation:
  max_prompts: null
  samples_per_prompt: 2
  temperature: 1.0
  top_p: 1.0
  top_k: null
checkpoint:
  every: 10
  keep_top_k: 2
  metric: val/reward
  mode: max
run:
  name: rlx
  steps: 4
  seed: 0
  validate_every: 10
  dir: run
  save_tokens: false
  profile: []
  accept_changes: false
algorithm:
  _target_: rlx.trainers.evaluation.Evaluator
  prompts_per_step: 2
  k: []
  confidence: 0.95
policy:
  _target_: rlx.policy.fsdp.FsdpPolicy
  workers: null
  tensor_parallel: 1
  sequence_parallel: false
  context_parallel: 1
  pipeline_parallel: 1
  expert_parallel: 1
  shard_size: null
  cpu_offload: false
  micro_batch_tokens: null
  share_prefixes: true
  activation_checkpointing: false
  backend_args:
    megatron: {}
    automodel: {}
generation:
  _target_: rlx.generation.torch.engine.TorchEngine
  max_new_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  order: null
  block_size: null
  steps_per_block: null
  max_batch_size: 128
  max_cached_tokens: 131072
  replicas: null
  tensor_parallel: 1
  expert_parallel: false
  python: null
  max_logprob_error: null
  engine_args:
    vllm: {}
    sglang: {}
    trtllm: {}
env:
  _target_: rlx.envs.function.FunctionEnv
  reward: tests.stored_runs.reward.vowels
  workers: 8
cluster:
  _target_: rlx.cluster.local.LocalCluster
  nodes: 1
  gpus_per_node: 0
  address: null
  colocate: null
  weight_sync: auto
  sync_bucket_mb: 256.0
  max_restarts: 3
  stall_timeout: 1800.0
  time: null
  site: null
  account: null
  partition: null
  partitions: {}
  qos: null
  cpus_per_node: null
  image: null
  mounts: []
  python: python
  setup: []
  sbatch: {}
  max_requeues: 50
  after: null
  services: {}
logger: {}
rewards: {}
dry_run: false
