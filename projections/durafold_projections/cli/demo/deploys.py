"""The scene in which releases change under a client that never retries."""

import http.client
import itertools
import json
import sys
import threading
import time

from durafold_projections.cli.demo.stage import Stage

_APP = """\
import os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        with open(sys.argv[1], "a") as received:
            print(self.path[1:], file=received)
        self.send_response(204)
        self.send_header("Release", os.environ["DURAFOLD_RELEASE"])
        self.end_headers()
    def log_message(self, *_):
        pass

ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""

_CONFIG = """\
[proxy]
listen = "127.0.0.1:0"

[process.web]
policy = "proxied"
command = [{python}, "app.py", {record}]
"""


class _Client(threading.Thread):
    """POSTs 1, 2, 3 and so on over one connection, until it is told to stop or one fails."""

    def __init__(self, port: int) -> None:
        super().__init__(daemon=True)
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        self.releases: list[str] = []
        self.failure: Exception | None = None
        self.stopping = False

    def run(self) -> None:
        try:
            self._connection.connect()
            self._connection.auto_open = False
            while not self.stopping:
                self._connection.request("POST", f"/{len(self.releases) + 1}")
                with self._connection.getresponse() as response:
                    if response.status != 204:
                        raise http.client.HTTPException(f"status {response.status}")
                    self.releases.append(response.headers["Release"])
                time.sleep(0.005)
        except (OSError, http.client.HTTPException) as error:
            self.failure = error
        finally:
            self._connection.close()


def play(stage: Stage) -> None:
    for folder, code in {".": _APP, "v2": _APP, "v3": "import a_missing_module\n"}.items():
        (stage.folder / folder).mkdir(exist_ok=True)
        (stage.folder / folder / "app.py").write_text(code)
    record = stage.folder / "received.txt"
    python, path = (json.dumps(str(it), ensure_ascii=False) for it in (sys.executable, record))
    (stage.folder / "durafold.toml").write_text(_CONFIG.format(python=python, record=path), "utf-8")
    stage.heading(
        "A web application runs behind the proxy. A client POSTs to it and never retries."
    )
    stage.run("up", "-d")
    first = json.loads(stage.read("status", "--json"))
    client = _Client(first["proxy"]["port"])
    client.start()

    def await_answer_of(release: str) -> None:
        stage.until(release, lambda: client.releases[-1:] == [release] or client.failure)

    await_answer_of("initial")
    stage.heading("Kill the owner, and deploy the folder v2.")
    stage.kill(first["owner"]["pid"])
    stage.until(
        "a new owner", stage.status, lambda s: s["owner"] not in (None, first["owner"]["pid"])
    )
    stage.run("deploy", "v2")
    await_answer_of("v2")

    stage.heading("Deploy a release that can't start, then go back to the first.")
    stage.run("deploy", "v3", status=1)
    stage.run("rollback")
    await_answer_of("initial")

    client.stopping = True
    client.join()
    stage.run("down")
    count = len(client.releases)
    stage.check(client.failure is None, f"all {count:,} requests were answered, on one connection")
    received = record.read_text().split()
    stage.check(received == [str(n + 1) for n in range(count)], "each reached the application once")
    order = [release for release, _ in itertools.groupby(client.releases)]
    stage.check(order == ["initial", "v2", "initial"], "the answers came from initial, v2, initial")
