"""An engine that records what it is sent and answers as a test tells it to."""

import contextlib
import json
import socket
import socketserver
import sys
import threading
import weakref
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

METRICS = b"# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running 3.0\n"
USED = {
    "prompt_tokens": 100,
    "cached_tokens": 64,
    "completion_tokens": 7,
    "first_token_at": None,
    "final": True,
}
ANSWER = {"id": "cmpl-1", "choices": [{"index": 0, "text": "hi", "message": {"content": "hi"}}]}


@dataclass
class Received:
    path: str
    headers: Message
    raw: bytes
    connection: socket.socket

    @property
    def body(self):
        return json.loads(self.raw)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/health":
            faulty = (self.server.status or {}).get("fault")
            self.reply(200 if self.server.healthy and not faulty else 503, b"")
        elif self.path == "/metrics":
            self.reply(200, METRICS)
        elif self.path == "/v1/models" and "X-Request-Id" not in self.headers:  # the gate's own
            self.reply(200, self.server.listing())
        elif self.path == "/openapi.json":
            self.reply(200 if self.server.schema else 404, self.server.schema or b"")
        elif self.path == "/kvseal/status":
            self.reply(200 if self.server.status else 404, json.dumps(self.server.status).encode())
        elif self.path.startswith("/kvseal/usage?"):
            self.server.usage_questions += 1
            if self.server.drops_usage_questions:
                self.close_connection = True
                return
            ids = parse_qs(urlsplit(self.path).query)["id"]
            known = dict.fromkeys(ids, self.server.usage) if self.server.usage else {}
            self.reply(200, json.dumps(known).encode())
        else:
            self.do_POST()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.received = Received(self.path, self.headers, raw, self.connection)
        self.server.received.append(self.received)
        self.close_connection = True  # unless the answer is whole
        self.server.answer(self)

    def reply(self, status, body, **headers):
        self.send_response(status)
        fixed = {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in (fixed | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = False

    def begin_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, data):
        """An empty chunk ends the stream."""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.close_connection = bool(data)

    def wait_for_hangup(self):
        self.rfile.read(1)
        self.server.hung_up.set()

    def log_message(self, *_):
        pass


class StandIn(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, path, model="smol", adapters=(), schema=None):
        self.schema = schema
        self.models = [model, *adapters]
        super().__init__(str(path), Exchange)
        self._connections = weakref.WeakSet()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.healthy = True
        self.status = None
        self.usage_questions = 0
        self.drops_usage_questions = False
        self.usage = None
        """What it says that each request used."""
        self.received = []
        self.hung_up = threading.Event()
        self.answer = lambda exchange: exchange.reply(
            200, self.listing() if exchange.path == "/v1/models" else json.dumps(ANSWER).encode()
        )

    def listing(self):
        names = enumerate(self.models)
        return json.dumps({"data": [{"id": name, "root": f"/{n}"} for n, name in names]}).encode()

    def stream(self, *chunks):
        def answer(exchange):
            exchange.begin_stream()
            for chunk in (*chunks, b""):
                exchange.chunk(chunk)

        self.answer = answer

    def hold_streams(self):
        """Send one event, and the rest only once the returned event is set."""
        release = threading.Event()

        def answer(exchange):
            exchange.begin_stream()
            exchange.chunk(b"data: first\n\n")
            release.wait()
            exchange.chunk(b"data: [DONE]\n\n")
            exchange.chunk(b"")

        self.answer = answer
        return release

    def process_request(self, connection, address):
        self._connections.add(connection)
        super().process_request(connection, address)

    def handle_error(self, *args):
        if not isinstance(sys.exception(), ConnectionError):  # a gate may hang up at any moment
            super().handle_error(*args)

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
