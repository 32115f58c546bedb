"""Payments, the warehouse and mail, outside the service: a ledger of what they have done."""

import collections
import contextlib
import http.server
import json
import threading

REFUSALS = {("/charges", "cents", 402): 402, ("/shipments", "item", "unicorn"): 409}


class Partners(http.server.ThreadingHTTPServer):
    """Does a thing once for each idempotency key, so a repeat under a new key shows."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = collections.Counter()
        """By path and order, repeats included."""
        self.unavailable = set()
        """The items whose shipments get a 503."""
        self.held = []
        """The order and the caller's port of each charge that is made, and not answered."""
        self._done = collections.defaultdict(set)
        self._answering, self._lock = threading.Event(), threading.Lock()
        self._answering.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *raised):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Its callers get killed."""

    def count(self, path, order):
        with self._lock:
            return len(self._done[path, order])

    @contextlib.contextmanager
    def holding_answers(self):
        self.held = []
        self._answering.clear()
        try:
            yield
        finally:
            self._answering.set()

    def serve(self, path, key, body, port):
        for (its_path, field, value), status in REFUSALS.items():
            if path == its_path and body[field] == value:
                return status
        if body.get("item") in self.unavailable:
            return 503
        with self._lock:
            self._done[path, body["order"]].add(key)
            self.calls[path, body["order"]] += 1
        if path == "/charges" and not self._answering.is_set():
            self.held.append((body["order"], port))
            self._answering.wait()
        return 200


class _Request(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key, port = self.headers["Idempotency-Key"], self.client_address[1]
        self.send_response(self.server.serve(self.path, key, body, port))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass
