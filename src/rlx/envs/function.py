"""One answer, scored by the user's own function."""

import inspect
import sys

from rlx.config.build import locate
from rlx.envs.base import Env, source_of
from rlx.errors import UserError
from rlx.records import Reply, Task
from rlx.rollout.chat import Chat

_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}


class RewardFunction:
    """The user's function at a dotted path, of which `workers` calls may be in progress at once."""

    def __init__(self, path: str, key: str, workers: int) -> None:
        self.path, self.workers = path, workers
        self._function, self._module = locate(path, key), sys.modules[path.rpartition(".")[0]]
        self.is_async = inspect.iscoroutinefunction(self._function)
        signature = inspect.signature(self._function)
        self.takes_batches = _takes_batches(self._function, signature)
        if not self.takes_batches and not _takes_two(signature):
            raise UserError(
                f"{key}={path} takes {signature}. It must take (completion, row), or (completions, **kwargs) as in TRL."
            )

    def source_code(self) -> str:
        return source_of(*self.definitions())

    def definitions(self) -> list[object]:
        return [self._module, getattr(self._function, "func", self._function)]  # a partial has a func


def _takes_batches(function: object, signature: inspect.Signature) -> bool:
    """TRL passes every argument by name, so the completions need not be the first parameter, or any."""
    names = list(signature.parameters)
    if "completions" in names or _TRL_ARGUMENTS & set(names[:2]):
        return True
    if _takes_two(signature) or "completion" in names:
        return False
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds and inspect.isfunction(function):
        # f(solution, **kwargs) looks the completions up by name, while f(text, **kwargs) is a mistake.
        names += [constant for constant in function.__code__.co_consts if isinstance(constant, str)]
    return kinds == [inspect.Parameter.VAR_KEYWORD] or bool(_TRL_ARGUMENTS & set(names))


def _takes_two(signature: inspect.Signature) -> bool:
    try:
        signature.bind("completion", {})
    except TypeError:
        return False
    return True


class FunctionEnv(Env):
    """It only plays. The run's rewards call the function, as they do those under `rewards`."""

    _reward_function: RewardFunction

    def __init__(self, reward: str, workers: int = 8) -> None:
        self._reward_function = RewardFunction(reward, "env.reward", workers)

    async def play(self, task: Task, chat: Chat) -> float:
        return await self.grade(await chat.complete(task.messages, task.tools), task, chat)

    async def grade(self, reply: Reply, task: Task, chat: Chat) -> float:
        return 0.0  # the function's verdict takes its place

    def source_code(self) -> str:
        return self._reward_function.source_code()

    def _reward_definitions(self) -> list[object]:
        return self._reward_function.definitions()
