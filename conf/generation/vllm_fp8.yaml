# vLLM with FP8 weights. Importance weights correct for the quantised sampler.
defaults: [vllm, _self_]
engine_args:
  vllm:
    quantization: fp8
