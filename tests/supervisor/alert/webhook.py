"""A webhook on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.end_to_end.project import until


class Webhook(ThreadingHTTPServer):
    """It answers with `status`. With None, it keeps the caller waiting."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Hook)
        self.url = f"http://127.0.0.1:{self.server_port}/path-s3cret"
        self.status, self.calls, self.closed = 200, [], threading.Event()
        self.refuses_why, self.headers = False, {}

    def got(self, kind, status, count=1, answered=200):
        def look():
            wanted = (kind, status, answered)
            found = [it for _, it, code in self.calls if (it["kind"], it["status"], code) == wanted]
            return found if len(found) >= count else None

        return until(look, f"{kind} to be {status}")


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.headers, body, status := self.server.status))
        if status is None:
            self.server.closed.wait()
            return
        is_too_long = self.server.refuses_why and body["why"]
        self.send_response(413 if is_too_long else status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.closed.set()
        server.shutdown()
