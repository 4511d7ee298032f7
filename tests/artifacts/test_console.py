import os
import pty
import subprocess
import sys

import pytest

from rlx.artifacts.health import symptoms

HEALTHY = {"train/groups_uniform": 0.5, "train/grad_norm": 1, "train/lr": 1e-6, "train/entropy": 1, "tokens/trained": 9}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"train/groups_uniform": 1, "train/grad_norm": 0, "train/groups_all_right": 1}, "needs harder tasks"),
        ({"train/groups_uniform": 1, "train/grad_norm": 0}, "the reward depends on the answer"),
        ({"train/lr": 0}, "the learning rate is 0"),
        ({"val/skipped_prompts": 2}, "2 prompts of a validation were skipped"),
        ({"train/truncated": 0.95}, "95% of answers are truncated"),
        ({"train/entropy": 0.001}, "Entropy has collapsed"),
        ({"train/logprob_error": 0.5}, "Sampler and trainer differ"),
    ],
)
def test_each_symptom_has_its_warning(change, message):
    found = [text for _, text in symptoms(HEALTHY, [HEALTHY | change] * 3)]
    assert [message in text for text in found] == ([True] if message else [])


def test_a_terminal_gets_a_live_bar():
    script = (
        "from rlx.artifacts.console import Progress\n"
        "progress = Progress(0, 4)\n"
        "progress.show({'step': 1, 'train/reward': 0.25, 'tokens/generated': 200, 'time/step': 2})\n"
        "progress.close()\n"
    )
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stdout=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    output = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert "step 1/4  reward 0.250  100 tokens/s  0:00:06 left" in output
    assert "━" in output


@pytest.mark.parametrize("dropped", [0, 4])
def test_a_step_that_trains_nothing_names_the_key_behind_it(dropped):
    row = HEALTHY | {"train/truncated": 1, "tokens/trained": 0, "train/dropped_episodes": dropped}
    said = " ".join(text for _, text in symptoms(HEALTHY, [row] * 3))
    assert ("seq_logprob_error_threshold" in said, "mask_truncated" in said) == (bool(dropped), not dropped)
