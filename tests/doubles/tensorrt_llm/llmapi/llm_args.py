import enum

from tensorrt_llm.signatures import API, Fields

ExecutorMemoryType = enum.Enum("ExecutorMemoryType", API["tensorrt_llm.llmapi.llm_args.ExecutorMemoryType"]["enum"])
_OF_LLM = [
    parameter | {"kind": "KEYWORD_ONLY"}
    for parameter in API["tensorrt_llm.LLM"]["methods"]["__init__"]["params"]
    if parameter["name"] != "kwargs"
]


class TorchLlmArgs(Fields, name="tensorrt_llm.llmapi.llm_args.TorchLlmArgs", inherited=_OF_LLM):
    pass


class KvCacheConfig(Fields, name="tensorrt_llm.llmapi.llm_args.KvCacheConfig"):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        if not 0 <= self.free_gpu_memory_fraction <= 1:
            raise ValueError("free_gpu_memory_fraction must be between 0 and 1")


class CudaGraphConfig(Fields, name="tensorrt_llm.llmapi.llm_args.CudaGraphConfig"):
    pass


class SleepConfig(Fields, name="tensorrt_llm.llmapi.llm_args.SleepConfig"):
    pass
