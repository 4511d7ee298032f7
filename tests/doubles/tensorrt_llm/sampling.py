import numpy as np
import torch

from tensorrt_llm.signatures import Fields


class SamplingParams(Fields, name="tensorrt_llm.SamplingParams"):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        if (self.top_k or 0) < 0:
            raise ValueError("top_k must be at least 0")
        if self.logprobs_simple_format and self.logprobs != 0:
            raise ValueError("logprobs_simple_format needs logprobs=0")
        self._used = False

    def _setup(self, tokenizer, generation_config):
        """The sequences of ids that stop a request."""
        assert not self._used, "SamplingParams is changed on submission, and cannot be used again"
        self._used, stops = True, [[id] for id in self.stop_token_ids or ()]
        if self.end_id is not None:
            if self.stop:
                raise RuntimeError("stop strings are not encoded when end_id is given")
            return stops
        self.end_id = tokenizer.eos_token_id
        stops += [[id] for id in np.atleast_1d(generation_config.eos_token_id or []) if id != self.end_id]
        return stops + [tokenizer.encode(text, add_special_tokens=False) for text in self.stop or ()]

    def _draw(self, logits, generator):
        unset = (self.temperature, self.top_p, self.top_k) == (None, None, None)
        greedy = unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0
        processed = (logits / (self.temperature or 1.0)).log_softmax(0)
        id = int(logits.argmax() if greedy else torch.multinomial(processed.exp(), 1, generator=generator))
        return id, float((processed if self.logprobs_mode == "processed" else logits.log_softmax(0))[id])
