"""A hub on loopback, in this process, that notes each download and can stall or fail one."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self, files, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.downloads = dict(files), []
        self.digest = hashlib.sha256
        # Half of this file is sent, and the rest once `go_on` is set.
        self.stalls, self.stalled, self.go_on = None, threading.Event(), threading.Event()
        self.refuses, self.lists_only_main = None, False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.go_on.set()
        self.shutdown()
        self.server_close()

    @property
    def commit(self):
        return hashlib.sha1(json.dumps(self.files).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        name = self.path.partition(f"/resolve/{hub.commit}/")[2]
        if hub.lists_only_main and "/revision/" in self.path:
            self.send_error(404)
            return
        if self.path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "acme/llm", "sha": hub.commit, "siblings": siblings}).encode()
        elif name in hub.files and name != hub.refuses:
            body = hub.files[name].encode()
        else:
            self.send_error(403)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", f'"{hub.digest(body).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            hub.downloads += [name] if name else []
            self.wfile.write(body[: len(body) // 2])
            if name == hub.stalls:
                hub.stalled.set()
                hub.go_on.wait()
            with contextlib.suppress(OSError):
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
