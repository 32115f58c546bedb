"""Records the failure of docs/debugging.md.

It runs fixtures/projects/shop under a real supervisor, breaks it, and keeps the log and the output.
"""

import contextlib
import http.server
import shutil
import tempfile
import threading
from pathlib import Path

from durafold.log.reading import read_log
from tests.end_to_end.project import Project, kill, kill_all_in, until

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Receiver(http.server.BaseHTTPRequestHandler):
    status = 204

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(self.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def receiver():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def break_the_shop(shop):
    def failures():
        return sum(
            it.failures for it in read_log(shop.data, [], every_effect=True).pending_effects()
        )

    shop.run("up", "-d")
    shop.row("web", state="running")
    with (shop.folder / "prices.csv").open("a") as prices:
        prices.write("cocoa,3,80\n")
    Receiver.status = 503
    shop.run("restart", "prices", status=1)
    shop.row("prices", state="backoff", generation=4)
    kill(shop.owner)
    shop.adopted("mailer")
    shop.run("restart", "web", status=1)
    until(lambda: failures() >= 3, "deliveries to fail")
    Receiver.status = 204
    shop.row("prices", state="backoff", generation=6)
    until(lambda: not failures(), "deliveries to succeed")
    kill(shop.owner, shop.guardian)


def record(target):
    with tempfile.TemporaryDirectory() as scratch, receiver() as url:
        shop = Project(Path(shutil.copytree(FIXTURES / "projects" / "shop", f"{scratch}/shop")))
        shop.config.write_text(f'[output]\nurl = "{url}"\n\n{shop.config.read_text()}')
        try:
            break_the_shop(shop)
        finally:
            kill_all_in(Path(scratch))
        shutil.rmtree(target, ignore_errors=True)
        for part in ("log", "output"):
            shutil.copytree(
                shop.data / part, target / part, ignore=shutil.ignore_patterns("*.spool")
            )
