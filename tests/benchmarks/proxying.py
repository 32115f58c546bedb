"""The proxy against one nginx worker, both in front of the same nginx, loaded by wrk."""

import contextlib
import re
import socket
import subprocess

from tests.benchmarks.growth import SAME
from tests.benchmarks.rows import Comparison, Row
from tests.benchmarks.supervisors import Durafold, program, running
from tests.end_to_end.project import program as program_of
from tests.end_to_end.project import until
from tests.support.ports import free_port

_SECONDS = 3
_TARGET = 0.7
_DEEP_PATH = "/api/v2/users/7?full=1"

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 16384; }
http {
  access_log off; keepalive_requests 100000000;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
  scgi_temp_path t;
  %s
}
"""
_BACKEND = 'server { listen 127.0.0.1:%d backlog=8192; return 200 "hello\\n"; }'
_PROXY = """
  upstream app { server 127.0.0.1:%d; keepalive 8192; keepalive_requests 100000000; }
  server {
    listen 127.0.0.1:%d backlog=8192; %s
    location / {
      proxy_pass http://app; proxy_http_version 1.1;
      proxy_set_header Connection ""; proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
      proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;
    }
  }
"""


def _answers(port):
    with socket.socket() as it:
        return it.connect_ex(("127.0.0.1", port)) == 0


_RUN_NGINX = ["-p", ".", "-e", "stderr", "-c", "nginx.conf"]


@contextlib.contextmanager
def _nginx_before(folder, backend, logged):
    folder.mkdir()
    port = free_port()
    log = "access_log access.log combined buffer=32k;" if logged else ""
    (folder / "nginx.conf").write_text(_NGINX % (_PROXY % (backend, port, log)))
    with subprocess.Popen([program("nginx"), *_RUN_NGINX], cwd=folder) as process:
        try:
            until(lambda: _answers(port))
            yield port
        finally:
            process.kill()


@contextlib.contextmanager
def _proxies(fresh, routes=(), logged=False):
    """The ports of durafold's proxy and of nginx's."""
    (folder := fresh()).mkdir()
    (folder / "template").write_text(_NGINX % _BACKEND.replace("%d", "PORT"))
    start = f'sed "s/PORT/$PORT/" template >nginx.conf; exec {program("nginx")} '
    web = {"policy": "proxied", "command": start + " ".join(_RUN_NGINX), "ready": {"http": "/"}}
    processes = {"web": web}
    if routes:  # The load goes to `web` all the same, by way of a host and two segments.
        web["route"] = "127.0.0.1/api/v2"
        processes["other"] = {"policy": "proxied", "command": program_of("echo"), "route": routes}
    top = f'[proxy]\nlisten = "127.0.0.1:0"\naccess_log = {str(logged).lower()}'
    with (
        running(Durafold(folder, processes, top)) as ours,
        _nginx_before(fresh(), ours.project.row("web", ready=True)["port"], logged) as theirs,
    ):
        yield ours.proxy_port(), theirs


def _rate(port, connections, path="/"):
    load = ["-t1", f"-c{connections}", f"-d{_SECONDS}s", "--timeout", "10s"]
    url = f"http://127.0.0.1:{port}{path}"
    said = subprocess.check_output([program("wrk"), *load, url], text=True)
    assert "Non-2xx" not in said and "Socket errors" not in said, said
    return float(re.search(r"Requests/sec:\s+(\S+)", said)[1])


def proxy(fresh):
    with _proxies(fresh) as (ours, theirs):
        yield Comparison(
            "one nginx worker",
            lambda: _rate(theirs, 64),
            [Row("proxy, 64 connections", lambda: _rate(ours, 64), _TARGET)],
        )
    routes = [it for n in range(50) for it in (f"site{n}.test/api", f"127.0.0.1/api/r{n}")]
    with _proxies(fresh, routes) as (ours, theirs):
        yield Comparison(
            "one nginx worker",
            lambda: _rate(theirs, 64, _DEEP_PATH),
            [Row("proxy, 100 routes", lambda: _rate(ours, 64, _DEEP_PATH), _TARGET)],
        )
    with _proxies(fresh, logged=True) as (ours, theirs):
        yield Comparison(
            "one nginx worker with a buffered log",
            lambda: _rate(theirs, 64),
            [Row("proxy, access log", lambda: _rate(ours, 64), _TARGET)],
        )


def connections(fresh):
    with _proxies(fresh) as (ours, theirs):
        for name, port, target in (("proxy", ours, SAME), ("nginx", theirs, None)):

            def cost(connections, port=port):
                return 1e6 / _rate(port, connections)

            row = Row(f"{name}, a request, 5,000 connections", lambda: cost(5000), at_most=target)
            yield Comparison("at 500", lambda: cost(500), [row], "µs", most_rounds=3)
