"""Runs under Gym's interpreter: Gym's `vllm_model` server, which here also tells rlx whose request each one is.

Agents that build their own requests put the row's rollout id into the URL of this server, and Gym passes it no further.
"""

from typing import Any

from nemo_gym.openai_utils import NeMoGymAsyncOpenAI
from nemo_gym.rollout_correlation import current_rollout_id
from responses_api_models.vllm_model.app import VLLMModel

_create_chat_completion = NeMoGymAsyncOpenAI.create_chat_completion


async def _create_with_episode_key(client: Any, **request: Any) -> Any:
    if key := current_rollout_id():
        request["metadata"] = {"rlx_episode": key} | (request.get("metadata") or {})
    return await _create_chat_completion(client, **request)


# Not a subclass, since with num_workers Gym starts its own class by name. Those workers import this module too.
NeMoGymAsyncOpenAI.create_chat_completion = _create_with_episode_key

if __name__ == "__main__":
    VLLMModel.run_webserver()
