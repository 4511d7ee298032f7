import transformers

from tensorrt_llm.executor.ray.executor import RayExecutor
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs
from tensorrt_llm.signatures import API, bind, listed


class RequestError(RuntimeError):
    pass


@listed("tensorrt_llm.AsyncLLM")
class AsyncLLM:
    def __init__(
        self, placement_groups=None, placement_bundle_indices=None, per_worker_gpu_share=None, *args, **kwargs
    ):
        assert placement_groups is None, "the first positional argument is placement_groups"
        kwargs.setdefault("ray_worker_extension_cls", "tensorrt_llm.llmapi.rlhf_utils.WorkerExtension")
        try:
            self._arguments = arguments = TorchLlmArgs(**kwargs)
        except TypeError as error:
            raise ValueError(f"AsyncLLM {error}") from None
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer or arguments.model)
        self._generation_config = transformers.GenerationConfig.from_pretrained(arguments.model)
        self._executor, self._in_transition = RayExecutor(arguments), False

    async def setup_async(self):
        await self._executor.start_workers()

    def generate_async(self, *args, **kwargs):
        call = bind(API["tensorrt_llm.LLM"]["methods"]["generate_async"]["params"], args, kwargs)
        prompt_ids, parameters, limits = call["inputs"]["prompt_token_ids"], call["sampling_params"], self._arguments
        unchunked = not limits.enable_chunked_prefill and len(prompt_ids) > limits.max_num_tokens
        if unchunked or len(prompt_ids) > limits.max_input_len:
            raise RequestError("the prompt is too long")
        if len(prompt_ids) + parameters.max_tokens > limits.max_seq_len:
            raise RequestError("max_tokens is beyond max_seq_len")
        assert self._executor.running < limits.max_batch_size, "a request aborted while it queues is never answered"
        stops = parameters._setup(self._tokenizer, self._generation_config)
        return self._executor.submit(prompt_ids, parameters, stops)

    async def collective_rpc(self, method, args=(), kwargs=None):
        if self._in_transition:
            raise RuntimeError("Only get_memory_status is allowed during a memory transition")
        return await self._executor.call(method, *args, **kwargs or {})

    async def release(self, tags):
        await self._transition("sleep", tags)

    async def resume(self, tags):
        await self._transition("wakeup", tags)

    def shutdown(self):
        self._executor.shutdown()

    async def _transition(self, method, tags):
        self._in_transition = True
        try:
            await self._executor.call(method, tags)
        finally:
            self._in_transition = False
