"""What the inspectors of both engines share. It is copied beside them, and knows no kvseal."""

import hashlib
import json
import socketserver
import threading
from pathlib import Path

import torch

SLOW_STEP_SECONDS = 0.25


class Inspection:
    """Its methods can be called through a Unix socket. Each layer has blocks first."""

    def __init__(self, layers, path):
        self.layers, self.path, self.steps, self.residue = layers, path, [], {}
        self._full_speed = threading.Event()
        self._full_speed.set()
        inspector = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                call, *args = json.loads(self.rfile.readline())
                self.wfile.write(json.dumps(getattr(inspector, call)(*args)).encode())

        path.unlink(missing_ok=True)
        server = socketserver.UnixStreamServer(str(path), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def content(self, block):
        """A hash of the block in every layer, or None if each of its bytes is zero."""
        parts = torch.cat([layer[block].flatten().view(torch.uint8) for layer in self.layers]).cpu()
        return hashlib.sha256(parts.numpy()).hexdigest()[:16] if parts.any() else None

    def pool(self):
        contents = map(self.content, range(len(self.layers[0])))
        return {block: content for block, content in enumerate(contents) if content}

    def note_residue(self, request_id, blocks):
        self.residue.setdefault(request_id, sum(bool(self.content(block)) for block in blocks))

    def note_step(self, request_ids):
        self.steps.append(request_ids)
        self._full_speed.wait(SLOW_STEP_SECONDS)

    def slow_down(self):
        self._full_speed.clear()

    def speed_up(self):
        self._full_speed.set()

    def note_at_stop(self):
        Path(f"{self.path}.at-stop").write_text(json.dumps(self.pool()))

    def found_in_blocks(self, name):
        """How many of a request's blocks held data just before its first step."""
        return next(count for request_id, count in self.residue.items() if name in request_id)

    def device(self):
        return self.layers[0].device.type

    def take_steps(self):
        steps, self.steps = self.steps, []
        return steps
