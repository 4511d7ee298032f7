"""This module translates sampling and the engine, from the block of the chosen backend."""

from rlx.config.engines import MAX_KEPT_TOKENS, SglangConfig, TrtllmConfig, VllmConfig
from rlx.convert.recipe import Recipe
from rlx.convert.source import Source

_GENERATION = "policy.generation"
_BLOCKS = {
    "vllm": ("vllm_cfg", "vllm_kwargs"),
    "sglang": ("sglang_cfg", "sglang_kwargs"),
    "trtllm": ("trtllm_cfg", "trtllm_kwargs"),
    "others": ("mcore_generation_config", "dynamo_cfg"),
}
_SET_BY = {"vllm": VllmConfig.set_by, "sglang": SglangConfig.set_by, "trtllm": TrtllmConfig.set_by}


def translate(source: Source, recipe: Recipe) -> None:
    if (engine := source.take(f"{_GENERATION}.backend", "vllm")) not in _SET_BY:
        recipe.leave(f"{_GENERATION}.backend", engine, "rlx has no such engine, so the recipe samples with vLLM.")
        engine = "vllm"
    recipe.choices["generation"] = engine
    for name, blocks in _BLOCKS.items():
        if name != engine:
            for block in blocks:
                source.take(f"{_GENERATION}.{block}")
    _sampling(source, recipe)
    _engine(source, recipe, engine)


def _sampling(source: Source, recipe: Recipe) -> None:
    context = recipe.values["model.max_seq_len"]
    limit = source.take(f"{_GENERATION}.max_new_tokens", context or 256)
    temperature = source.take(f"{_GENERATION}.temperature", 1.0)
    stop = [] if source.peek("env.should_use_nemo_gym") else source.peek(f"{_GENERATION}.stop_strings", [])
    source.take(f"{_GENERATION}.stop_strings")
    # In both, an answer gets no more than the room that its prompt leaves.
    recipe.set("generation", max_new_tokens=min(limit, (context or limit + 1) - 1), temperature=temperature, stop=stop)
    top_p, top_k = source.take(f"{_GENERATION}.top_p", 1.0), source.take(f"{_GENERATION}.top_k", 0)
    _truncation(recipe, top_p, top_k)
    temperature = source.take(f"{_GENERATION}.val_temperature", temperature)
    top_p, top_k = source.take(f"{_GENERATION}.val_top_p", top_p), source.take(f"{_GENERATION}.val_top_k", top_k)
    if temperature:
        recipe.set("validation", temperature=temperature, top_p=top_p, top_k=top_k if top_k > 0 else None)


def _truncation(recipe: Recipe, top_p: float, top_k: int) -> None:
    cuts = {name: value for name, value, is_set in (("top_p", top_p, top_p < 1), ("top_k", top_k, top_k > 0)) if is_set}
    if recipe.choices["generation"] == "trtllm":
        for name, value in cuts.items():
            reason = "TensorRT-LLM does not say which tokens it kept, so only validation has the cut."
            recipe.leave(f"{_GENERATION}.{name}", value, reason)
    elif cuts:
        if top_k > MAX_KEPT_TOKENS:
            cuts["top_k"] = MAX_KEPT_TOKENS
        recipe.set("generation", **cuts)
        recipe.differences.append(
            f"The trainer's softmax is over the tokens that the sampler kept, {MAX_KEPT_TOKENS} at most, where NeMo-RL "
            "applies top-p and top-k anew to the trainer's logits."
        )


def _engine(source: Source, recipe: Recipe, engine: str) -> None:
    block, extra = (f"{_GENERATION}.{name}" for name in _BLOCKS[engine])
    tensor = source.take(f"{block}.{'tp_size' if engine == 'sglang' else 'tensor_parallel_size'}", 1)
    experts = [
        source.take(f"{block}.{name}", 1) for name in ("expert_parallel_size", "ep_size", "moe_expert_parallel_size")
    ]
    options = dict(source.take(extra, {}))
    sizes = [source.take(f"{block}.{name}") for name in ("max_num_seqs", "max_batch_size", "max_running_requests")]
    if size := options.pop("max_num_seqs", None) or next((size for size in sizes if size), None):
        recipe.set("generation", max_batch_size=size)
    recipe.set("generation", tensor_parallel=tensor, expert_parallel=max(experts) > 1 and tensor > 1)

    if source.take(f"{block}.precision") == "fp8":
        if engine == "vllm":
            options["quantization"] = "fp8"
            recipe.differences.append("The engine quantises to FP8 by itself, where NeMo-RL sends it FP8 blocks.")
        else:
            recipe.leave(f"{block}.precision", "fp8", "docs/engines.md has this engine's options for FP8.")
    if (cache := source.take(f"{block}.kv_cache_dtype", "auto")) != "auto":
        options["kv_cache_dtype"] = cache
    if engine == "vllm" and source.take(f"{block}.enforce_eager"):
        options["enforce_eager"] = True
    for name in sorted(options.keys() & _SET_BY[engine].keys()):
        recipe.leave(f"{extra}.{name}", options.pop(name), f"rlx sets that from {_SET_BY[engine][name]}.")
    recipe.set("generation.engine_args", **{engine: options})

    for served in (f"{block}.http_server_serving_chat_kwargs", block):
        if variables := source.take(f"{served}.default_chat_template_kwargs"):
            recipe.values["model.chat_template_kwargs"] = recipe.values["model.chat_template_kwargs"] | variables
        template = source.take(f"{served}.chat_template", "default")
        if template not in ("default", f"{recipe.values['model.name']}/chat_template.jinja"):
            recipe.set("model", chat_template=template)
