"""Django under gunicorn's synchronous worker, with its own migrations and Alembic's."""

import contextlib
import hashlib
import http.client
import json
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.deploying import PROXY, Site
from tests.end_to_end.project import PATIENCE, PROGRAMS, until

for _package in ("django", "gunicorn", "alembic"):
    pytest.importorskip(_package)

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(400)]

DATA = random.Random(1).randbytes(3 << 20)
LATER_MIGRATIONS = {
    "shop/migrations/0002_refunds.py": """
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_orders")]
    operations = [migrations.RunSQL("CREATE TABLE refunds (id integer)")]
""",
    "alembic/versions/two.py": """
from alembic import op
revision, down_revision = "two", "one"
def upgrade():
    op.execute("CREATE TABLE shelves (id integer)")
""",
}


def python(*arguments):
    return [sys.executable, "-m", *arguments]


class Shop(Site):
    def __init__(self, project):
        super().__init__(project)
        for name in (".", "v1", "v2"):
            source = PROGRAMS.parent / "django_shop"
            shutil.copytree(source, project.folder / name, dirs_exist_ok=True)
        for name, text in LATER_MIGRATIONS.items():
            (project.folder / "v2" / name).write_text(text)

    def up(self, proxy=""):
        database = str(self.project.folder / "shop.db")
        env = {"env": {"DJANGO_SETTINGS_MODULE": "shop.settings", "SHOP_DB": database}}
        task = {"policy": "companion", "task": True, **env}
        app = "django.core.wsgi:get_wsgi_application()"
        web = python("gunicorn", app, "--bind", "127.0.0.1:${PORT}", "--no-control-socket")
        self.project.apply(
            f'{PROXY}trusted = []\nwait_timeout = "2m"\n{proxy}',
            django={**task, "command": python("django", "migrate")},
            alembic={**task, "command": python("alembic", "upgrade", "head"), "after": ["django"]},
            web={"policy": "proxied", "command": web, "stop": {"timeout": "1m"}, **env},
        )
        self.port = self.status()["proxy"]["port"]

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=3 * PATIENCE)
        return contextlib.closing(connection)

    def ask(self, path="/", **fields):
        with self.connect() as connection:
            connection.request("GET", path, headers=fields)
            return told(connection)


def told(connection, body=b""):
    response = connection.getresponse()
    text = response.read()
    assert response.status == 200, text
    answer = json.loads(text)
    assert (answer["size"], answer["sha256"]) == (len(body), hashlib.sha256(body).hexdigest())
    return answer


class Upload:
    """All of it is sent but its last byte."""

    def __init__(self, connection, size, chunked):
        self._connection, self._body, self._chunked = connection, DATA[:size], chunked
        connection.putrequest("POST", "/")
        connection.putheader(
            *(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", size))
        )
        connection.endheaders()
        self._send(self._body[:-1])

    def _send(self, data):
        self._connection.send(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def finish(self):
        self._send(self._body[-1:])
        self._send(b"")
        return told(self._connection, self._body)["release"]


@contextlib.contextmanager
def steady_load(shop):
    """Keep-alive clients that never retry. It gives the releases that have answered."""
    over, releases = threading.Event(), []

    def client(seed):
        choose = random.Random(seed).choice
        with shop.connect() as connection:
            while not over.wait(0.05):
                body = DATA[: choose([0, 0, 100, 100_000, 1_500_000])]
                sent = choose([body, iter([body[:7], body[7:]])])  # The second goes in chunks.
                connection.request("POST" if body else "GET", "/", sent if body else None)
                releases.append(told(connection, body)["release"])

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, seed) for seed in range(3)]
        try:
            yield releases
        finally:
            over.set()
            for it in clients:
                it.result()


def test_no_upload_blocks_the_worker_or_is_lost_in_a_deploy_a_handover_or_a_stop(project):
    shop = Shop(project)
    shop.up()
    assert shop.ask("/shop/cart", SCRIPT_NAME="/shop")["path"] == "/shop/cart"

    with contextlib.ExitStack() as stack:

        def uploads():
            kinds = [(size, chunked) for size in (10, len(DATA)) for chunked in (False, True)]
            return [Upload(stack.enter_context(shop.connect()), *kind) for kind in kinds]

        with steady_load(shop) as releases:

            def served_by(release):
                before = releases.count(release)
                until(lambda: releases.count(release) > before + 20, f"answers from {release}")

            over_the_deploy, over_both = uploads(), uploads()
            served_by("initial")
            shop.deploy("v2")
            shop.await_state("initial", "stopped")
            assert {it.finish() for it in over_the_deploy} == {"v2"}

            old = shop.status()["proxy"]["pid"]
            shop.up('idle_timeout = "5m"')
            served_by("v2")
            generations = shop.status()["proxy"]["generations"]
            assert [it["state"] for it in generations] == ["draining", "serving"]
            assert generations[0]["pid"] == old
            project.client.ask("restart", name="web")
            assert {it.finish() for it in over_both} == {"v2"}
            until(lambda: len(shop.status()["proxy"]["generations"]) == 1, "the old one to go")
            served_by("v2")

        over_the_stop = uploads()
        until(lambda: shop.status()["proxy"]["requests"] == 4, "the uploads to have begun")
        stop = shop.meanwhile(lambda: project.client.ask("stop", name="web"))
        shop.row("web:v2", stop_step="requests")
        assert {it.finish() for it in over_the_stop} == {"v2"}
        assert stop.result(PATIENCE)["state"] == "stopped"


def test_a_rollback_serves_the_old_code_on_a_schema_that_it_does_not_know(project):
    shop = Shop(project)
    shop.up()
    assert {"orders", "stock"} <= {*shop.ask()["tables"]}
    shop.deploy("v1")
    shop.deploy("v2")
    shop.await_state("v1", "stopped")
    with steady_load(shop) as releases:
        project.run("rollback")
        until(lambda: "v1" in releases, "an answer from v1")
    project.run("down")
    shop.up()
    answer = shop.ask()
    assert answer["release"] == "v1" and {"refunds", "shelves"} <= {*answer["tables"]}
    # What the rollback was spared.
    said = project.run("deploy", ".", "--id", "old", status=1).stderr
    assert "Can't locate revision identified by 'two'" in said
