"""Answers Prometheus's scrapes. It is no part of the owner, so it can report a missing one."""

import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

import click

from durafold import Error, Refused
from durafold_projections.terminal import plain
from durafold_projections.top.metrics import CONTENT_TYPE

MOST_CONNECTIONS = 32
_SILENCE_SECONDS = 10


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, host: str, port: int, scrape: Callable[[], str]) -> None:
        self._scrape = scrape
        self._scraping = threading.Lock()
        self._connections: set[object] = set()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        shown = f"[{host}]" if ":" in host else host
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:
            why = getattr(error, "strerror", None) or error
            raise Refused("cannot_listen", f"can't listen on {shown}:{port}: {why}") from None
        self.url = f"http://{shown}:{self.server_address[1]}/metrics"

    def scrape(self) -> str:
        with self._scraping:
            return self._scrape()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= MOST_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A client that has gone is no news.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = _SILENCE_SECONDS

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self._answer(404, "the metrics are at /metrics\n")
            return
        try:
            text = self.server.scrape()
        except (Error, OSError) as error:  # Its message has paths, which are not for the network.
            click.echo(plain(f"durafold: {error}"), err=True)
            self._answer(503, f"the log can't be read: {getattr(error, 'code', 'storage_error')}\n")
        else:
            self._answer(200, text)

    do_HEAD = do_GET

    def _answer(self, status: int, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def version_string(self) -> str:
        return "durafold"

    def log_message(self, format: str, *args: Any) -> None:
        pass
