"""Pieces of Gym configs, and a judge to point them at."""

import contextlib
import json
import secrets
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

POLICY = {"type": "responses_api_models", "name": "policy_model"}


def resources(implementation, **settings):
    return {"resources_servers": {implementation: {"entrypoint": "app.py", "domain": "other", **settings}}}


def agent(resources_server=None, implementation="simple_agent", **settings):
    if resources_server:
        settings["resources_server"] = {"type": "resources_servers", "name": resources_server}
    return {"responses_api_agents": {implementation: {"entrypoint": "app.py", "model_server": POLICY, **settings}}}


def model(url):
    settings = {"entrypoint": "app.py", "base_url": url, "api_key": "unused", "model": "judge"}
    settings |= {"return_token_id_information": False, "uses_reasoning_parser": False}
    return {"responses_api_models": {"vllm_model": settings}}


def model_named(name):
    return POLICY | {"name": name}


def free_port():
    """Above the ports that Gym gives its servers, and below those that the system hands out, as to Gym's Ray."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 21000 + secrets.randbelow(9000))) as probe,
        ):
            return probe.getsockname()[1]


@contextlib.contextmanager
def judge(answer):
    """Gives the URL of a model that says `answer(request)`. For None, it answers with an error."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if (text := answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))) is None:
                self.send_error(500)
                return
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
            body = {"id": "1", "object": "chat.completion", "created": 0, "model": "judge", "choices": [choice]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
