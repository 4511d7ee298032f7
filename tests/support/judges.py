"""A server on loopback that stands in for a judge, whose replies a test decides."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    number: int
    time: float
    path: str
    headers: dict
    body: dict

    @property
    def question(self):
        return self.body["messages"][0]["content"]


def reply(text, finish_reason="stop"):
    return 200, {}, {"choices": [{"finish_reason": finish_reason, "message": {"role": "assistant", "content": text}}]}


def refusal(status, headers=None, **error):
    return status, headers or {}, {"error": {"message": "No.", **error}}


class MockJudge:
    def __init__(self, respond):
        self.requests, self.most_at_once, self._at_once = [], 0, 0
        judge, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                with lock:
                    request = Request(len(judge.requests), time.monotonic(), self.path, self.headers, body)
                    judge.requests.append(request)
                    judge._at_once += 1
                    judge.most_at_once = max(judge.most_at_once, judge._at_once)
                response = respond(request)
                with lock:
                    judge._at_once -= 1
                if response is None:  # the connection drops, as when a server is killed
                    return
                status, headers, content = response
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
