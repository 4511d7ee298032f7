import asyncio
import importlib
import os
from types import SimpleNamespace

import torch
import transformers

from tensorrt_llm.signatures import API, bind, listed
from tensorrt_llm.worker import Worker


class RequestError(RuntimeError):
    pass


@listed("tensorrt_llm.llmapi.RequestOutput")
class RequestOutput:
    def __init__(self, executor, prompt_ids, parameters, stops):
        self._aborted, executor._running = False, executor._running + 1
        self._task = asyncio.ensure_future(self._run(executor, prompt_ids, parameters, stops))

    def abort(self):
        self._aborted = True

    def __await__(self):
        return asyncio.shield(self._task).__await__()  # giving up the wait does not end the request

    async def _run(self, executor, prompt_ids, parameters, stops):
        try:
            ids, logprobs, reason = await self._decode(executor._model_for(prompt_ids), prompt_ids, parameters, stops)
        finally:
            executor._running -= 1
        if not parameters.logprobs_simple_format:
            logprobs = [{id: SimpleNamespace(logprob=value, rank=1)} for id, value in zip(ids, logprobs, strict=False)]
        logprobs = [] if parameters.logprobs is None else logprobs
        self.outputs = [SimpleNamespace(token_ids=ids, logprobs=logprobs, finish_reason=reason)]
        return self

    async def _decode(self, model, prompt_ids, parameters, stops):
        ids, logprobs, cache = [], [], None
        generator = torch.Generator().manual_seed(parameters.seed or 0)
        while len(ids) < parameters.max_tokens:
            await asyncio.sleep(0)
            if self._aborted:
                return ids, logprobs[:-1], "cancelled"
            with torch.no_grad():
                output = model(torch.tensor([ids[-1:] or prompt_ids]), past_key_values=cache)
            id, logprob = parameters._draw(output.logits[0, -1].float(), generator)
            ids, logprobs, cache = [*ids, id], [*logprobs, logprob], output.past_key_values
            if id == parameters.end_id:
                return ids, logprobs, "stop"
            if stop := next((stop for stop in stops if ids[-len(stop) :] == stop), None):
                kept = len(ids) - len(stop) * (not parameters.include_stop_str_in_output)
                return ids[:kept], logprobs[:kept], "stop"
        return ids, logprobs, "length"


@listed("tensorrt_llm.AsyncLLM")
class AsyncLLM:
    def __init__(
        self, placement_groups=None, placement_bundle_indices=None, per_worker_gpu_share=None, *args, **kwargs
    ):
        assert placement_groups is None, "the first positional argument is placement_groups"
        assert os.environ.get("TLLM_RAY_FORCE_LOCAL_CLUSTER") == "1", "it would join any Ray that runs on this machine"
        own = bind(API["tensorrt_llm.LLM"]["methods"]["__init__"]["params"], args, kwargs)
        try:
            self._arguments = own | bind(API["tensorrt_llm.llmapi.llm_args.TorchLlmArgs"]["fields"], (), own["kwargs"])
        except TypeError as error:
            raise ValueError(f"AsyncLLM {error}") from None
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(own["tokenizer"] or own["model"])
        self._generation_config = transformers.GenerationConfig.from_pretrained(own["model"])
        self._paused = False

    async def setup_async(self):
        path = self._arguments["ray_worker_extension_cls"] or "tensorrt_llm.llmapi.rlhf_utils.WorkerExtension"
        extension = getattr(importlib.import_module(path.rpartition(".")[0]), path.rpartition(".")[2])
        if taken := [name for name in dir(extension) if not name.startswith("__") and hasattr(Worker, name)]:
            raise ValueError(f"Worker class already defines {taken}")
        extended = type("Extended", (Worker, extension), {})
        self._workers = [
            extended(self._arguments, gpu) for gpu in reversed(range(self._arguments["tensor_parallel_size"]))
        ]

    def generate_async(self, *args, **kwargs):
        call, limits = (
            bind(API["tensorrt_llm.LLM"]["methods"]["generate_async"]["params"], args, kwargs),
            self._arguments,
        )
        prompt_ids, parameters = call["inputs"]["prompt_token_ids"], call["sampling_params"]
        if self._paused:
            raise RuntimeError("AsyncLLM is paused")
        unchunked = not limits["enable_chunked_prefill"] and len(prompt_ids) > limits["max_num_tokens"]
        if unchunked or len(prompt_ids) > limits["max_input_len"]:
            raise RequestError("the prompt is too long")
        if len(prompt_ids) + parameters.max_tokens > limits["max_seq_len"]:
            raise RequestError("max_tokens is beyond max_seq_len")
        running = sum(worker.engine._running for worker in self._workers)
        assert running < limits["max_batch_size"], "a request that is aborted while it queues is never answered"
        stops = parameters._setup(self._tokenizer, self._generation_config)
        worker = self._workers[len(prompt_ids) % len(self._workers)]  # so that each one's weights matter
        return RequestOutput(worker.engine, prompt_ids, parameters, stops)

    async def collective_rpc(self, method, args=(), kwargs=None):
        def call(rank):
            return getattr(self._workers[rank], method)(*args, **kwargs or {})

        return await asyncio.gather(*(asyncio.to_thread(call, rank) for rank in range(len(self._workers))))

    async def release(self, tags):
        await self.collective_rpc("sleep", args=(tags,))

    async def resume(self, tags):
        await self.collective_rpc("wakeup", args=(tags,))

    async def pause_generation(self):
        self._paused = True

    async def resume_generation(self):
        self._paused = False

    def shutdown(self):
        self._workers = []
