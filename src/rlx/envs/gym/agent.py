"""An episode is one POST of its row to a Gym agent, which calls the model through the endpoint and gives the reward."""

import asyncio
import sys
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

from rlx.config.secrets import map_texts
from rlx.envs.gym.layout import PARAMETERS, Layout
from rlx.envs.gym.results import reward_of
from rlx.envs.gym.servers import GymServers
from rlx.envs.gym.unsupported import COHORT_SIZE, group_problems
from rlx.errors import UserError
from rlx.records import Address, GroupMember, Reward, Row, Task
from rlx.rollout.chat import Chat
from rlx.rollout.slots import Slots

_DEFAULT_CONCURRENCY = {"swe_agents": 256, "anyswe_agent": 256, "anyterminal_agent": 256}  # set in their code


class Agent:
    """This is one of Gym's agents, with the limits that it and its verifier set on episodes."""

    def __init__(self, name: str, layout: Layout, gym: GymServers) -> None:
        self._server = layout.servers[name]
        self._entry_server = layout.entry_server(name)
        self._gym = gym
        self._concealed = layout.concealed
        limit = self._server.settings.get("concurrency", _DEFAULT_CONCURRENCY.get(self._server.implementation))
        self._slots = Slots(
            int(limit) * int(self._server.settings.get("num_workers") or 1) if limit else sys.maxsize,
            f"The Gym agent {name} has a concurrency of {limit}, so further episodes wait their turn. To play more at "
            "once, raise that in env.overrides.",
        )
        self._group_verifier = next((server for server in layout.used_by(name) if COHORT_SIZE in server.settings), None)
        # For each attempt at a group that is compared as a whole: set once one of its episodes has failed.
        self._group_failed: weakref.WeakValueDictionary[tuple[str, int], asyncio.Event] = weakref.WeakValueDictionary()

    def check_group_sizes(self, sizes: Sequence[int]) -> None:
        if self._group_verifier and (problems := list(group_problems(self._group_verifier, sizes))):
            raise UserError(problems[0])

    async def play(self, task: Task, chat: Chat, slots: Slots) -> Reward:
        member = chat._member
        self.check_group_sizes([member.group_size])
        if not self._group_verifier:
            return await self._play(task, chat, slots, asyncio.Event())
        group_failed = self._group_failed.setdefault((member.group_id, member.attempt), asyncio.Event())
        try:
            with chat.waiting():  # it waits for the others of its group, and the verifier has time limits for that
                return await self._play(task, chat, slots, group_failed)
        except BaseException:
            group_failed.set()  # the others would wait in vain, so they are all tried again together
            raise

    async def _play(self, task: Task, chat: Chat, slots: Slots, group_failed: asyncio.Event) -> Reward:
        # In a queue inside Gym, the episode would time out.
        async with self._slots.held(chat.waiting), slots.held(chat.waiting):
            row = self._row(task, await chat.address(), chat._member)
            result = await self._run(row, group_failed)
        chat._require_valid_request()
        judge_calls = self._gym.judge_calls
        hidden_failure = judge_calls.take_failure(row["_ng_rollout_id"]) if judge_calls else None
        reward = reward_of(result, row, self._server)
        if hidden_failure:
            raise RuntimeError(f"The reward is not valid: {hidden_failure}")
        return reward

    def _row(self, task: Task, address: Address, member: GroupMember) -> Row:
        """Return the row to post. The episode's key travels in every way that some agent passes on."""
        parameters = task.row[PARAMETERS]
        row = task.row | {
            PARAMETERS: parameters | {"metadata": (parameters.get("metadata") or {}) | dict(address.metadata)},
            "_ng_rollout_id": address.api_key,
            "_ng_task_index": zlib.crc32(task.id.encode()),
            "_ng_rollout_index": member.index,
            "_ng_group_id": member.group_id,
            "_ng_group_attempt": member.attempt,
        }
        row.pop("_ng_attempt_index", None)  # left from a run of Gym's own, it would be appended to the key
        # The second agent does better through Gym's model server: at a full context, it then still runs the tests.
        implementation = self._server.implementation
        is_attached = self._server.folder is None
        if implementation == "mini_swe_agent" or (implementation == "mini_swe_agent_2" and is_attached):
            row |= {"policy_base_url": address.base_url, "policy_api_key": address.api_key}
        return row

    async def _run(self, row: Row, group_failed: asyncio.Event) -> dict[str, Any]:
        gym = self._gym
        running: asyncio.Future[Any] = asyncio.create_task(self._post(row))
        abandoned: asyncio.Future[Any] = asyncio.create_task(group_failed.wait())
        try:  # Gym waits for a dead server for ever, so the run must notice by itself
            await asyncio.wait([running, abandoned, gym.death], return_when=asyncio.FIRST_COMPLETED)
            if running.done() and running.exception():
                await gym.look_for_dead_server()
            gym.check()
            if not running.done():
                raise RuntimeError("Another episode of the group failed, and the verifier compares them all.")
            return running.result()
        finally:
            running.cancel()
            abandoned.cancel()

    async def _post(self, row: Row) -> dict[str, Any]:
        async with self._gym.http.post(f"{self._entry_server.url}/run", json=row) as response:
            if not response.ok:
                text = self._concealed(await response.text())
                raise RuntimeError(f"Gym's agent answered {response.status}: {text:.600}")
            result = await response.json()
        # Not the transcript, which is long and is not saved.
        return {
            name: value if name == "response" else map_texts(value, self._concealed) for name, value in result.items()
        }
