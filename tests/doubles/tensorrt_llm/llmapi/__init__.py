from tensorrt_llm.llmapi.result import RequestOutput

__all__ = ["RequestOutput"]
