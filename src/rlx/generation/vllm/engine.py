"""Drives vLLM's AsyncLLM, which talks to its own processes on this node over private Unix sockets."""

import asyncio
import os
import time
from dataclasses import replace
from typing import Any

from rlx.config.engines import MAX_KEPT_TOKENS
from rlx.generation.external import ExternalEngine, Sampled
from rlx.generation.receiving import Receipt
from rlx.generation.span import Span
from rlx.records import Sampling

_SHUTDOWN_SECONDS = 30.0  # for vLLM to end its other workers when one has died
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_HOST_IP": "127.0.0.1",  # unless the engine spans nodes
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class VllmEngine(ExternalEngine):
    """This is the adapter for `generation=vllm`."""

    async def launch(self) -> None:
        os.environ.update(_VARIABLES | dict(os.environ))
        if self.span:
            os.environ["VLLM_HOST_IP"] = self.span.address  # the driver's own value would be right for one node at most
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = AsyncEngineArgs(**self._arguments() | self.config.engine_options)
        if self.span and self.span.follows:
            self._executor = _start_headless_workers(arguments)
        else:
            self._llm: Any = AsyncLLM.from_engine_args(arguments)

    def _arguments(self) -> dict[str, Any]:
        config, model, sharing = self.config, self.model, self.sharing
        # Its share is of the GPU's total memory, as rlx's is.
        on_gpus = {"gpu_memory_utilization": sharing.memory_share, "enable_sleep_mode": sharing.sleeps}
        on_cpus = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31, "block_size": 32}
        return {
            **(on_gpus if self.device == "cuda" else on_cpus),
            "model": model.name,
            "tokenizer": model.tokenizer,
            "dtype": self.dtype,
            "trust_remote_code": model.trust_remote_code,
            "hf_overrides": model.config_overrides,
            "max_model_len": self.max_seq_len,
            "max_num_seqs": self.capacity,
            "tensor_parallel_size": config.tensor_parallel,
            **(_multi_node_arguments(self.span) if self.span else {}),
            "enable_expert_parallel": config.expert_parallel,
            "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
            **({"return_sampling_mask": True} if config.truncates else {}),  # an option that older forks lack
            # It keeps routes by the blocks of its prefix cache.
            **({"enable_return_routed_experts": True, "enable_prefix_caching": True} if self.route_layout else {}),
            # It would hold a tower that no sync sends, and keep memory free for the largest video.
            **({"language_model_only": True} if self.is_multimodal else {}),
            "generation_config": "vllm",  # not the checkpoint's sampling defaults
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
            "worker_extension_cls": "rlx.generation.vllm.extension.Extension",
        }

    async def sample(
        self, name: str, prompt_ids: list[int], sampling: Sampling, seed: int, known_routes: int
    ) -> Sampled:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if self.config.truncates:
            sampling = _with_bounded_kept_sets(sampling)
        # vLLM reports routes for all requests or for none, so one that wants none skips those of its prompt.
        first_route = known_routes if sampling.return_routes else len(prompt_ids) - 1
        parameters = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            seed=seed,
            stop=list(sampling.stop),
            stop_token_ids=list(sampling.stop_token_ids),
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **({"routed_experts_prompt_start": first_route} if self.route_layout else {}),
        )
        results = await self._watched(_drain(self._llm.generate({"prompt_token_ids": prompt_ids}, parameters, name)))
        output = results[-1].outputs[0]
        logprobs = [by_id[id].logprob for id, by_id in zip(output.token_ids, output.logprobs or (), strict=True)]
        routes = output.routed_experts if sampling.return_routes else None
        if sampling.return_kept_sets and output.sampling_mask:
            return Sampled(list(zip(output.token_ids, logprobs, output.sampling_mask.token_ids, strict=True)), routes)
        return Sampled(list(zip(output.token_ids, logprobs, strict=True)), routes)

    async def abort(self, names: list[str]) -> None:
        await self._watched(self._llm.abort(names))

    async def pause_generation(self, *, sleep: bool) -> None:
        await self._watched(self._llm.pause_generation(mode="abort", clear_cache=True))
        if sleep:
            await self._watched(self._llm.sleep(level=2))  # which keeps no copy of the weights

    async def wake(self) -> None:
        await self._watched(self._llm.wake_up(tags=["weights"]))

    async def begin_update(self) -> None:
        await self._watched(self._llm.collective_rpc("rlx_begin"))

    async def receive(self, messages: list[str]) -> list[Receipt]:
        return await self._watched(self._llm.collective_rpc("rlx_receive", args=(messages,)))

    async def end_update(self) -> list[int]:
        return await self._watched(self._llm.collective_rpc("rlx_end"))

    async def resume_generation(self, *, slept: bool) -> None:
        if slept:  # only now, when the buckets have left the device
            await self._watched(self._llm.wake_up(tags=["kv_cache"]))
        await self._watched(self._llm.resume_generation())

    async def close(self) -> None:
        self._llm.shutdown()

    async def _watched(self, call: Any) -> Any:
        try:
            return await call
        except Exception as error:
            # A call to the workers fails with a bare Exception, also for a death that vLLM reports only later.
            deadline = time.monotonic() + (_SHUTDOWN_SECONDS if type(error) is Exception else 0)
            while not self._llm.errored and time.monotonic() < deadline:
                await asyncio.sleep(0.1)
            if self._llm.errored:
                self.die()
            raise


def _multi_node_arguments(span: Span) -> dict[str, Any]:
    return {
        "distributed_executor_backend": "mp",
        "nnodes": span.nodes,
        "node_rank": span.node_rank,
        "master_addr": span.leader_address,
        "master_port": span.port,
    }


def _start_headless_workers(arguments: Any) -> Any:
    """Start a follower's workers, which take their calls from the leader's node. This process ends if one dies."""
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    # The context is the leader's, since the defaults for the size of a batch depend on it.
    executor = MultiprocExecutor(arguments.create_engine_config(UsageContext.ENGINE_CONTEXT, headless=True))
    executor.register_failure_callback(lambda: os._exit(1))
    return executor


def _with_bounded_kept_sets(sampling: Sampling) -> Sampling:
    """vLLM returns kept sets for all requests or for none. So validation too needs a temperature and a top-k."""
    if not sampling.temperature:
        return replace(sampling, temperature=1.0, top_p=1.0, top_k=1)
    return replace(sampling, top_k=sampling.top_k or MAX_KEPT_TOKENS)


async def _drain(stream: Any) -> list[Any]:
    return [result async for result in stream]
