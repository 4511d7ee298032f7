"""A verifier whose reward is the answer's length, and whose result has whatever marks the row asks for."""

from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from pydantic import ConfigDict


class Request(BaseVerifyRequest):
    marks: dict = {}  # noqa: RUF012
    question: str = ""  # for the judge, whose answer and errors are ignored


class Verdict(BaseVerifyResponse):
    model_config = ConfigDict(extra="allow")


class Marks(SimpleResourcesServer):
    ray_enabled = False

    async def verify(self, body: Request) -> Verdict:
        if body.question:
            await self.server_client.post("judge", "/v1/responses", json={"input": body.question})
        return Verdict(**body.model_dump(), **body.marks, reward=len(body.response.output_text))


Marks.run_webserver()
