"""What a run learns, as opposed to how long it runs, where, and what it records. A resume compares this."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rlx.config.schema import Config, flatten, to_dict

_LEARNED = (
    *("model.", "data.", "env.", "algorithm.", "optim.", "run.seed", "rollout.max_turns", "rollout.failure_reward"),
    *("generation.max_new_tokens", "generation.temperature", "generation.stop", "rewards."),
    *("generation.order", "generation.block_size", "generation.steps_per_block"),
)
_FREE = (
    *("data.validation", "algorithm.max_filtered_batches", "model.trust_remote_code"),
    *("env.workers", "env.url", "env.python", "env.venvs", "env.start_timeout", "env.repos"),
    *("env.sandbox.backend", "env.sandbox.url", "env.sandbox.python", "env.sandbox.max_concurrent"),
    *(
        "data.train",
        "rewards.url",
        "rewards.api_key_env",
        "rewards.max_concurrent",
        "rewards.retries",
        "rewards.timeout",
    ),
)


def identity(config: Config, contents: dict[str, str]) -> dict[str, Any]:
    """`contents` stands in for what the config only names, such as the data and the reward's code."""
    keys, learned = flatten(to_dict(config)), _LEARNED if config.algorithm.trains else (*_LEARNED, "validation.")
    return {key: value for key, value in keys.items() if key.startswith(learned) and _kind(key) not in _FREE} | contents


def _kind(key: str) -> str:
    """A key of a source or of a named reward, without that name."""
    key = re.sub(r"^data\.sources\.[^.]+\.(env\.)?", lambda match: match[1] or "data.", key)
    return re.sub(r"^rewards\.[^.]+", "rewards", key)


def differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for key in sorted(before.keys() | now.keys()):
        old, new = before.get(key), now.get(key)
        if old == new:
            continue
        if isinstance(old, str) and isinstance(new, str) and "\n" in old + new:
            changes = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm=""))[3:]
            yield from (f"{key}:", *(f"  {line}" for line in changes[:20]))
        else:
            yield f"{key}: {old} -> {new}"


def differing_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Among flat configs, apart from the keys that only name a run."""
    keys = dict.fromkeys(key for config in configs for key in config if key not in ("run.dir", "run.name"))
    return [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
