"""Drives TensorRT-LLM's AsyncLLM. Its workers need Ray, so each engine starts a private one on its own GPUs."""

import asyncio
import os
from pathlib import Path
from typing import Any

from rlx.errors import UserError
from rlx.generation.outside import Leg, OutsideEngine
from rlx.process.offspring import private_ray, ray_scratch
from rlx.records import Sampling

_CHECK_SECONDS = 5.0
_CACHE = "kv_cache"
_VARIABLES = {
    "TRTLLM_NO_USAGE_STATS": "1",
    "TLLM_RAY_FORCE_LOCAL_CLUSTER": "1",  # the run's own Ray may be of another version, and has given the GPUs away
    "TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL": "True",  # so that copies stay on the stream that rlx waits for
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**29),
}


class TrtllmEngine(OutsideEngine):
    async def launch(self) -> None:
        for name in [name for name in os.environ if name.startswith("RAY_")]:  # of the Ray that started this process
            del os.environ[name]
        if not all(gpu.isdigit() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu):
            raise UserError("generation=trtllm takes GPUs by number only. Put no UUIDs in CUDA_VISIBLE_DEVICES.")
        self._scratch = ray_scratch()
        variables = private_ray(Path(self._scratch.name))
        os.environ.update(variables | _VARIABLES | {"RAY_TMPDIR": self._scratch.name, "HOME": variables["RLX_HOME"]})
        from tensorrt_llm import AsyncLLM

        self._results: dict[str, Any] = {}
        os.environ["HOME"] = variables["HOME"]  # while Ray starts. The workers get the variables of the next call.
        self._llm: Any = AsyncLLM(**self._arguments())
        os.environ["HOME"] = variables["RLX_HOME"]
        await self._llm.setup_async()
        self._watching = asyncio.create_task(self._watch_workers())

    def _arguments(self) -> dict[str, Any]:
        from tensorrt_llm.llmapi.llm_args import KvCacheConfig, SleepConfig

        config, model, own = self.config, self.model, self.config.own_engine_args
        arguments = {
            "model": model.name,
            "tokenizer": model.tokenizer,
            "dtype": self.dtype,
            "trust_remote_code": model.trust_remote_code,
            "max_seq_len": self.max_seq_len,
            "max_input_len": self.max_seq_len,  # the default refuses prompts above 1024 tokens
            "enable_chunked_prefill": True,  # and without this, those above max_num_tokens
            "max_batch_size": self.capacity,
            "tensor_parallel_size": config.tensor_parallel,
            "sleep_config": SleepConfig(),
            "ray_worker_extension_cls": "rlx.generation.trtllm.extension.Extension",
        }
        if model.config_overrides:
            arguments["model_kwargs"] = model.config_overrides
        if config.expert_parallel:
            arguments |= {"moe_expert_parallel_size": config.tensor_parallel, "moe_tensor_parallel_size": 1}
        cache = {"free_gpu_memory_fraction": self.memory_share} | own.get("kv_cache_config", {})
        return arguments | own | {"kv_cache_config": KvCacheConfig(**cache)}

    async def sample(self, name: str, prompt_ids: list[int], sampling: Sampling, seed: int) -> Leg:
        from tensorrt_llm import SamplingParams

        parameters = SamplingParams(  # every field, since unset ones mean greedy or come from the checkpoint
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            min_p=0.0,
            repetition_penalty=1.0,
            seed=seed,
            stop=list(sampling.stop) or None,
            stop_token_ids=list(sampling.stop_token_ids) or None,
            include_stop_str_in_output=True,  # or the stop token is cut from the ids too
            detokenize=False,
            logprobs=0,
            logprobs_mode="processed" if sampling.temperature else "raw",  # raw ignores the temperature
            logprobs_simple_format=True,
        )
        self._results[name] = result = self._llm.generate_async({"prompt_token_ids": prompt_ids}, parameters)
        try:
            output = (await self._watched(result)).outputs[0]
        finally:
            del self._results[name]
        # After an abort the two may differ in length, and the next leg samples the rest again.
        return list(zip(output.token_ids, output.logprobs or (), strict=output.finish_reason != "cancelled"))

    async def abort(self, names: list[str]) -> None:
        async def abort() -> None:
            for result in (self._results[name] for name in names if name in self._results):
                result.abort()

        await self._watched(abort())

    async def halt(self, *, sleep: bool) -> None:
        if sleep:
            await self._call("reset_prefix_cache")  # or its index would point at discarded blocks
            await self._watched(self._llm.release(_memory()))

    async def wake(self) -> None:
        await self._watched(self._llm.resume([kind for kind in _memory() if kind != _CACHE]))

    async def begin_update(self) -> None:
        await self._call("rlx_begin")

    async def receive(self, messages: list[str]) -> list[dict[str, int]]:
        return await self._call("rlx_receive", messages)

    async def end_update(self) -> list[int]:
        return await self._call("rlx_end")

    async def proceed(self, *, slept: bool) -> None:
        if slept:  # only now, when the buckets have left the device
            await self._watched(self._llm.resume([_CACHE]))
        await self._call("reset_prefix_cache")

    async def close(self) -> None:
        self._watching.cancel()
        self._llm.shutdown()
        self._scratch.cleanup()

    async def _call(self, method: str, *args: Any) -> Any:
        return await self._watched(self._llm.collective_rpc(method, args=args))

    async def _watch_workers(self) -> None:
        """A request whose worker has died is never answered, and raises nothing."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._check_workers()

    async def _check_workers(self) -> None:
        try:
            await self._llm.collective_rpc("report_device_id")
        except Exception:
            self.die()

    async def _watched(self, call: Any) -> Any:
        """Its errors do not tell a bad request from a dead worker."""
        try:
            return await call
        except Exception:
            await self._check_workers()
            raise


def _memory() -> list[str]:
    from tensorrt_llm.llmapi.llm_args import ExecutorMemoryType

    return [kind.value for kind in ExecutorMemoryType if not kind.value.startswith("_")]
