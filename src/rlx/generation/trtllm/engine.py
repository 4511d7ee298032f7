"""Drives TensorRT-LLM's AsyncLLM. Its workers need Ray, so each engine starts a private one on its own GPUs."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from rlx.errors import UserError
from rlx.generation.external import ExternalEngine, Sampled
from rlx.generation.receiving import Receipt
from rlx.generation.trtllm import arguments
from rlx.process.subprocesses import private_ray, scratch_of_this_process
from rlx.records import Sampling

_CHECK_SECONDS = 5.0
_VARIABLES = {
    "TRTLLM_NO_USAGE_STATS": "1",
    "TLLM_RAY_FORCE_LOCAL_CLUSTER": "1",  # the run's own Ray may be of another version, and has given the GPUs away
    "TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL": "True",  # so that copies stay on the stream that rlx waits for
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**29),
}


class TrtllmEngine(ExternalEngine):
    """This is the adapter for `generation=trtllm`."""

    async def launch(self) -> None:
        for name in [name for name in os.environ if name.startswith("RAY_")]:  # of the Ray that started this process
            del os.environ[name]
        if not all(gpu.isdigit() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu):
            raise UserError("generation=trtllm takes GPUs by number only. Put no UUIDs in CUDA_VISIBLE_DEVICES.")
        scratch = scratch_of_this_process()
        variables = private_ray(scratch) | _VARIABLES | {"RAY_TMPDIR": str(scratch)}
        # Ray shows the workers' variables on a command line while it starts them, so the token goes into a file.
        (scratch / "token").write_text(variables.pop("RAY_AUTH_TOKEN"))
        variables["RAY_AUTH_TOKEN_PATH"] = str(scratch / "token")
        # Ray starts an idle Python for each CPU that it counts, and each of TensorRT-LLM's workers reserves one.
        variables["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": self.config.tensor_parallel})
        os.environ.update(variables | {"HOME": variables["RLX_HOME"]})
        from tensorrt_llm import AsyncLLM

        self._results: dict[str, Any] = {}
        self._moving_memory = asyncio.Lock()  # held by `release` and `resume`, during which other calls may be refused
        llm_arguments = arguments.llm_arguments(self)
        os.environ["HOME"] = variables["HOME"]  # while Ray starts. The workers get the variables of the next call.
        self._llm: Any = AsyncLLM(**llm_arguments)
        os.environ["HOME"] = variables["RLX_HOME"]
        await self._llm.setup_async()
        self._watching = asyncio.create_task(self._watch_workers())

    async def unsupported_reason(self) -> str | None:
        return (await self._call("rlx_unsupported_reason"))[0]

    async def sample(
        self, name: str, prompt_ids: list[int], sampling: Sampling, seed: int, known_routes: int
    ) -> Sampled:
        parameters = arguments.sampling_parameters(sampling, seed)
        self._results[name] = result = self._llm.generate_async({"prompt_token_ids": prompt_ids}, parameters)
        try:
            output = (await self._watched(result)).outputs[0]
        except Exception:
            # Some versions fail to report a request that was aborted before its first token. Any other fault
            # comes back in the next call, which samples these tokens again.
            if not result.aborted():
                raise
            return Sampled([])
        finally:
            del self._results[name]
        # After an abort the two may differ in length, and the next call samples the rest again.
        return Sampled(list(zip(output.token_ids, output.logprobs or (), strict=output.finish_reason != "cancelled")))

    async def abort(self, names: list[str]) -> None:
        async def abort() -> None:
            for result in (self._results[name] for name in names if name in self._results):
                result.abort()

        await self._watched(abort())

    async def pause_generation(self, *, sleep: bool) -> None:
        if sleep:
            await self._call("reset_prefix_cache")  # or its index would point at discarded blocks
            await self._call("rlx_keep_constants")
            await self._watched(self._move_memory(self._llm.release, arguments.memory_tags()))

    async def wake(self) -> None:
        tags = [tag for tag in arguments.memory_tags() if tag != arguments.CACHE_TAG]
        await self._watched(self._move_memory(self._llm.resume, tags))
        await self._call("rlx_restore_constants")

    async def begin_update(self) -> None:
        await self._call("rlx_begin")

    async def receive(self, messages: list[str]) -> list[Receipt]:
        return await self._call("rlx_receive", messages)

    async def end_update(self) -> list[int]:
        return await self._call("rlx_end")

    async def abandon_update(self) -> None:
        await self._call("rlx_abandon")

    async def resume_generation(self, *, slept: bool) -> None:
        if slept:  # only now, when the buckets have left the device
            await self._watched(self._move_memory(self._llm.resume, [arguments.CACHE_TAG]))
        await self._call("reset_prefix_cache")

    async def close(self) -> None:
        self._watching.cancel()
        self._llm.shutdown()

    async def _call(self, method: str, *args: Any) -> Any:
        return await self._watched(self._llm.collective_rpc(method, args=args))

    async def _move_memory(self, method: Callable[[list[str]], Awaitable[None]], tags: list[str]) -> None:
        async with self._moving_memory:
            await method(tags)

    async def _watch_workers(self) -> None:
        """A request whose worker has died is never answered, and raises nothing."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._check_workers()

    async def _check_workers(self) -> None:
        try:
            async with self._moving_memory:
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
