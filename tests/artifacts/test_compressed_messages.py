import pickle
from dataclasses import replace

import numpy as np

from rlx.artifacts.rollout_buffer import read_rollout_buffer, write_rollout_buffer
from rlx.artifacts.rollouts import describe
from rlx.records import CompressedMessages, Group, Reward, Task, TokenSequence, Trajectory

MESSAGES = [{"role": role, "content": f"Schön, {n}. " * 50} for n in range(20) for role in ("user", "assistant")]


def test_compressed_messages_read_as_the_list_does_in_a_fraction_of_its_bytes():
    sent = pickle.dumps(CompressedMessages(MESSAGES))
    messages = pickle.loads(sent)
    assert (list(messages), len(messages), messages[-1], messages[1:3]) == (MESSAGES, 40, MESSAGES[-1], MESSAGES[1:3])
    assert len(sent) < len(pickle.dumps(MESSAGES)) / 4


def test_rollouts_and_the_rollout_buffer_hold_the_plain_messages(tmp_path):
    sequence = TokenSequence(np.array([1, 2], np.int32), np.array([False, True]))
    plain = Trajectory([sequence], np.zeros(1, np.float32), np.zeros(1, np.int32), MESSAGES, 20, "stop", Reward(1))
    compressed = replace(plain, messages=CompressedMessages(MESSAGES))
    group = Group(Task("a", "env", MESSAGES[:1], None, {}, "line 1"), 0, "scored", [compressed])
    assert describe(group, compressed, with_tokens=True) == describe(group, plain, with_tokens=True)

    write_rollout_buffer(tmp_path / "buffer", {0: group}, {})
    [trajectory] = read_rollout_buffer(tmp_path / "buffer", {}, lambda _: (0, group.task))[0].trajectories
    assert trajectory.messages == MESSAGES
