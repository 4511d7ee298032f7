"""A verifier whose reward is the answer's length, and whose result has whatever marks the row asks for."""

from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from pydantic import ConfigDict


class Request(BaseVerifyRequest):
    marks: dict = {}  # noqa: RUF012


class Verdict(BaseVerifyResponse):
    model_config = ConfigDict(extra="allow")


class Marks(SimpleResourcesServer):
    ray_enabled = False

    async def verify(self, body: Request) -> Verdict:
        return Verdict(**body.model_dump(), **body.marks, reward=len(body.response.output_text))


Marks.run_webserver()
