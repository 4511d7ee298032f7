import enum

from tensorrt_llm.signatures import API, Fields

ExecutorMemoryType = enum.Enum("ExecutorMemoryType", API["tensorrt_llm.llmapi.llm_args.ExecutorMemoryType"]["enum"])


class KvCacheConfig(Fields, name="tensorrt_llm.llmapi.llm_args.KvCacheConfig"):
    pass


class SleepConfig(Fields, name="tensorrt_llm.llmapi.llm_args.SleepConfig"):
    pass
