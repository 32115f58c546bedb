"""The recipes of services.md, under the real servers."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from tests.docs.pages import blocks
from tests.support import postgres
from tests.support.invoking import invoke
from tests.support.ports import free_port
from tests.support.programs import DURAFOLD, ENVIRONMENT, eventually

pytestmark = pytest.mark.thorough

PATIENCE = 120
SLOW = 13
"""A charge of so many cents ends only once its engine is closing."""

PAYMENTS = f"""
import os, sys, time
from durafold.toolkit import blocking_side

def charge(cents, key):
    if os.environ["APP"] == "urls":
        from django.contrib.contenttypes.models import ContentType
        ContentType.objects.create(app_label="charge", model=key)
    if os.environ["APP"] == "web":
        import flask
        assert flask.current_app.name == "web"
    if cents == {SLOW}:
        with open("begun", "a") as file:
            file.write("once")
        engine = blocking_side(sys.modules[os.environ["APP"]].engine)
        while "closing" not in engine.health().problem:
            time.sleep(0.05)
    return "paid"
"""
SETTINGS = """
import os
from urllib.parse import urlsplit
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["127.0.0.1"], "urls"
INSTALLED_APPS = ["django.contrib.contenttypes"]
ORDERS_LOG = os.environ["ORDERS_LOG"]
url = urlsplit(os.environ["DATABASE_URL"])
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None, "NAME": url.path[1:],
    "HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password,
    "OPTIONS": {"application_name": "orm"},
}}
"""


class Service:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.environment = {
            **ENVIRONMENT,
            **dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), str(folder)),
            "ORDERS_LOG": str(folder / "data"),
        }
        for block in blocks("services.md"):
            (folder / block.file).write_text(block.text)
        (folder / "payments.py").write_text(PAYMENTS)

    @contextlib.contextmanager
    def running(self, *argv):
        with open(self.folder / "said", "a") as said:
            options = {"stdout": said, "stderr": said, "start_new_session": True}
            process = subprocess.Popen(argv, cwd=self.folder, env=self.environment, **options)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print((self.folder / "said").read_text())

    def gunicorn(self, app):
        options = ["--workers", "2", "--preload", "--bind", f"127.0.0.1:{self.port}"]
        return self.running(sys.executable, "-m", "gunicorn", app, *options)

    def uvicorn(self, *arguments):
        options = ["--host", "127.0.0.1", "--port", str(self.port)]
        return self.running(sys.executable, "-m", "uvicorn", *arguments, *options)

    def ask(self, path, data=None):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}/{path}", data, PATIENCE) as response:
            return response.status

    def is_healthy(self):
        with contextlib.suppress(urllib.error.URLError):
            return self.ask("health") == 200

    def place(self, key, cents):
        assert self.ask(f"orders/{key}/{cents}", b"") == 200

    def stop_during_a_charge(self, process):
        eventually((self.folder / "begun").exists, PATIENCE)
        process.terminate()
        process.wait(PATIENCE)
        log = self.environment["ORDERS_LOG"]
        events = invoke("tail", "--json", "--key", "slow", "--data-dir", log).out
        assert "paid" in events and "EffectFailed" not in events
        assert (self.folder / "begun").read_text() == "once"
        assert "Traceback" not in (self.folder / "said").read_text()

    def serves_and_stops(self, process):
        eventually(self.is_healthy, PATIENCE)
        self.place("slow", SLOW)
        self.stop_during_a_charge(process)


@pytest.fixture
def service(tmp_path):
    return Service(tmp_path)


@pytest.fixture
def database(service):
    """Django's, as a function that gives one value."""
    pytest.importorskip("django")
    server, name = postgres.shared(), postgres.fresh_schema()
    server.sql(f"CREATE DATABASE {name}")
    columns = "id serial, app_label text, model text, backend int DEFAULT pg_backend_pid()"
    server.sql(f"CREATE TABLE django_content_type ({columns})", database=name)
    (service.folder / "settings.py").write_text(SETTINGS)
    service.environment |= {
        "APP": "urls",
        "DATABASE_URL": server.url(database=name),
        "DJANGO_SETTINGS_MODULE": "settings",
    }
    return lambda query: server.sql(query, database=name)[0][0]


def test_fastapi_under_uvicorn(service):
    pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    service.environment["APP"] = "api"
    with service.uvicorn("api:app") as process:
        service.serves_and_stops(process)


def test_flask_under_a_gunicorn_whose_master_has_used_the_engine(service):
    pytest.importorskip("flask"), pytest.importorskip("gunicorn")
    service.environment["APP"] = "web"
    with open(service.folder / "web.py", "a") as file:
        file.write("engine.send(order, 'early', order.start(1), command_id='place')\n")
    with service.gunicorn("web:app") as process:
        service.serves_and_stops(process)


@pytest.mark.parametrize("orders", [20, pytest.param(150, marks=pytest.mark.soak)])
def test_orders_under_django_leave_no_idle_connection(service, database, orders):
    pytest.importorskip("gunicorn")
    service.environment["ORDERS_LOG"] = service.environment["DATABASE_URL"]
    orm = "FROM pg_stat_activity WHERE application_name = 'orm' AND datname = current_database()"
    with service.gunicorn("django.core.wsgi:get_wsgi_application()") as process:
        eventually(service.is_healthy, PATIENCE)
        for key in range(orders):
            service.place(key, 1)
        charges = "SELECT count(DISTINCT model) FROM django_content_type"
        eventually(lambda: database(charges) == orders, PATIENCE)
        # Each attempt has had a connection of its own, so none has waited for its thread to end.
        sessions = "SELECT count(DISTINCT backend) = count(*) FROM django_content_type"
        assert database(sessions)
        eventually(lambda: database(f"SELECT count(*) {orm}") == 0, PATIENCE)
        service.serves_and_stops(process)


@pytest.mark.soak
def test_django_under_uvicorn_closes_without_a_lifespan(service, database):
    pytest.importorskip("uvicorn")
    with service.uvicorn("--factory", "django.core.asgi:get_asgi_application") as process:
        service.serves_and_stops(process)


@pytest.mark.soak
def test_a_worker_sets_django_up(service, database):
    with open(service.folder / "urls.py", "a") as file:
        file.write("from django.contrib.contenttypes.models import ContentType\n")
        file.write(f"engine.send(order, 'slow', order.start({SLOW}))\n")
    urls = service.folder / "urls.py"
    urls.write_text(urls.read_text().replace("order.steps)", "order.steps, run_effects=False)"))
    with service.running(*DURAFOLD, "worker", "--app", "urls:engine") as process:
        service.stop_during_a_charge(process)
        assert process.returncode == 0


def test_celerys_prefork_pool(service):
    celery, redis = pytest.importorskip("celery"), pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    url = f"redis://127.0.0.1:{service.port}"
    service.environment |= {"APP": "tasks", "BROKER_URL": url}

    def is_listening():
        with contextlib.suppress(redis.ConnectionError), redis.Redis.from_url(url) as connection:
            return connection.ping()

    broker = ["redis-server", "--bind", "127.0.0.1", "--port", str(service.port), "--save", ""]
    worker = ["-A", "tasks", "worker", "-c", "2", "--without-mingle", "--without-gossip"]
    with service.running(*broker):
        eventually(is_listening, PATIENCE)
        with celery.Celery(broker=url, set_as_current=False) as app:
            app.send_task("tasks.place", ["slow", SLOW])
        with service.running(sys.executable, "-m", "celery", *worker) as process:
            service.stop_during_a_charge(process)
