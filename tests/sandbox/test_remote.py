"""The client for NeMo-Skills' sandbox, against a double of its HTTP protocol."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rlx.config.envs import SandboxConfig
from rlx.sandbox.pool import Sandboxes

FIELDS = {"generated_code", "timeout", "language", "std_input", "max_output_characters", "traceback_verbosity"}


def test_each_episode_has_a_session_of_its_own_which_is_deleted():
    sessions = {}

    async def execute(request):
        body, session = await request.json(), request.headers["X-Session-ID"]
        assert set(body) == FIELDS
        assert body["language"] == "ipython"
        new = session not in sessions
        sessions.setdefault(session, []).append(body["generated_code"])
        status = body["generated_code"] if body["generated_code"] in ("timeout", "error") else "completed"
        answer = {"process_status": status, "stdout": "+".join(sessions[session]), "stderr": ""}
        return web.json_response(answer | {"new_session_created": new})

    async def delete(request):
        del sessions[request.match_info["id"]]
        return web.json_response({})

    async def main():
        app = web.Application()
        app.add_routes([web.post("/execute", execute), web.delete("/sessions/{id}", delete)])
        async with Server(app) as server:
            sandboxes = Sandboxes(SandboxConfig(backend="remote", url=str(server.make_url("/"))))
            await sandboxes.check()
            async with sandboxes.open() as first, sandboxes.open() as second:
                shown = [
                    str(await sandbox.python(code)) for sandbox, code in [(first, "a"), (second, "b"), (first, "c")]
                ]
                assert shown == ["a", "b", "a+c"]
                assert [(await second.python(code)).status for code in ("error", "timeout")] == [1, None]
                sessions.clear()
                assert "variables are gone" in str(await first.python("d"))
                await second.python("e")

    asyncio.run(main())
    assert sessions == {}


@pytest.mark.parametrize(("printed", "end"), [(10**5, "last line\n"), (2**23, "<output cut>")])
def test_both_ends_of_a_long_output_are_kept(printed, end):
    async def execute(request):
        limit = (await request.json())["max_output_characters"]
        stdout = f"first line\n{'x' * printed}last line\n"
        stdout = stdout[:limit] + "<output cut>" if len(stdout) > limit else stdout  # as the real server cuts it
        return web.json_response({"process_status": "error", "stdout": stdout, "stderr": "ZeroDivisionError"})

    async def main():
        app = web.Application()
        app.add_routes([web.post("/execute", execute)])
        async with Server(app) as server:
            config = SandboxConfig(backend="remote", url=str(server.make_url("/")), max_output=100)
            async with Sandboxes(config).open() as sandbox:
                return (await sandbox.python("1 / 0")).text

    start, _, rest = asyncio.run(main()).partition(" bytes left out]\n")
    assert start.startswith("first line")
    assert rest.endswith(f"{end}ZeroDivisionError")
    assert len(rest) == 50
