"""An agent that builds its own requests, and finds the model as Gym's SWE agents do. It swallows every error."""

from nemo_gym.base_resources_server import BaseRunRequest
from nemo_gym.base_responses_api_agent import BaseResponsesAPIAgentConfig, SimpleResponsesAPIAgent
from nemo_gym.config_types import ModelServerRef
from nemo_gym.rollout_correlation import current_rollout_id
from nemo_gym.server_utils import request


class Config(BaseResponsesAPIAgentConfig):
    model_server: ModelServerRef


class Row(BaseRunRequest):
    second_request: dict = {}  # noqa: RUF012


class OwnRequests(SimpleResponsesAPIAgent):
    ray_enabled = False
    config: Config

    async def responses(self):
        raise NotImplementedError

    async def ask(self, rollout_id, **body):
        url = self.resolve_model_base_url(self.config.model_server.name, rollout_id)
        response = await request("POST", f"{url}/chat/completions", json=body)
        return (await response.json())["choices"][0]["message"]["content"] if response.ok else ""

    async def run(self, body: Row):
        messages = [{"role": "user", "content": "hi"}]
        for stray in (None, "rlx-ended"):  # neither may cost the other episodes their line to the model
            assert not await self.ask(stray, messages=messages)
        answer = await self.ask(current_rollout_id(), messages=messages)
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "again"}]
        return {"reward": len(await self.ask(current_rollout_id(), messages=messages, **body.second_request))}


OwnRequests.run_webserver()
