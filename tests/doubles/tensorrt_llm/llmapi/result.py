import asyncio
from types import SimpleNamespace

from tensorrt_llm.signatures import listed


@listed("tensorrt_llm.llmapi.RequestOutput")
class RequestOutput:
    def __init__(self, answer, abort, parameters):
        self._abort, self._aborted = abort, False
        self._task = asyncio.ensure_future(self._read(answer, parameters))

    def abort(self):
        self._abort()
        self._aborted = True

    def aborted(self):
        return self._aborted

    def __await__(self):
        return asyncio.shield(self._task).__await__()  # giving up the wait does not end the request

    async def _read(self, answer, parameters):
        ids, logprobs, reason = await answer
        if reason == "cancelled" and not ids:
            raise AttributeError("'LogProbStorage' object has no attribute 'log_probs'")
        if not parameters.logprobs_simple_format:
            logprobs = [{id: SimpleNamespace(logprob=value, rank=1)} for id, value in zip(ids, logprobs, strict=False)]
        logprobs = [] if parameters.logprobs is None else logprobs
        self.outputs = [SimpleNamespace(token_ids=ids, logprobs=logprobs, finish_reason=reason)]
        return self
