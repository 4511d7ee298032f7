"""A run stops on its first batches if the engine's log-probabilities are not the trainer's."""

import pytest

from rlx.generation.torch.engine import TorchEngine
from tests.support.runs import metrics

pytestmark = pytest.mark.system  # nearly all of these are whole runs


def before_temperature(self, logits, answers, real):
    token_ids, _ = real(self, logits, answers)
    return token_ids, [row.log_softmax(0)[id].item() for row, id in zip(logits, token_ids, strict=True)]


def other_model(self, logits, answers, real):
    return real(self, logits.flip(1), answers)


def imprecise(self, logits, answers, real):
    return real(self, logits.round(decimals=1), answers)


@pytest.mark.parametrize(
    ("fault", "diagnosis"),
    [(before_temperature, "before the temperature"), (other_model, "other weights"), (imprecise, "lower precision")],
)
def test_the_cause_is_diagnosed_and_the_limit_can_be_raised(rlx, small, monkeypatch, fault, diagnosis):
    real, arguments = TorchEngine._draw, [*small, "generation.temperature=0.6"]
    monkeypatch.setattr(TorchEngine, "_draw", lambda *args: fault(*args, real))
    output = rlx(*arguments, status=1)
    assert diagnosis in output
    assert "the limit is 0.005 (float32)" in output
    assert not metrics("run")
    rlx(*arguments, "generation.max_logprob_error=100")
