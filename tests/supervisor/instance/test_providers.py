"""S3 as other providers offer it, beside apps that have AWS variables of their own."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.end_to_end.project import kill_all_in, program
from tests.supervisor.instance.seaweed import KEYS
from tests.supervisor.instance.site import Site, require_litestream

pytestmark = pytest.mark.thorough

BASE = "/storage/v1/s3"


@contextlib.contextmanager
def gateway(s3):
    """Serves S3 below a path, and without bulk deletes. Yields its endpoint, and the requests."""
    seen = []

    class Forward(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            seen.append((self.command, self.path, self.headers))
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, headers, data = 501, [], b""
            if self.path.startswith(f"{BASE}/") and "?delete" not in self.path:
                server = http.client.HTTPConnection(s3.endpoint.removeprefix("http://"))
                with contextlib.closing(server):
                    sent = {**self.headers, "X-Forwarded-Prefix": BASE}
                    server.request(self.command, self.path.removeprefix(BASE), body, sent)
                    answer = server.getresponse()
                    status, headers, data = answer.status, answer.getheaders(), answer.read()
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{BASE}", seen
        finally:
            server.shutdown()


def test_a_store_with_a_path_in_its_endpoint_and_no_bulk_delete_works(site, s3):
    with gateway(s3) as (endpoint, seen):
        url = s3.url().replace(s3.endpoint, endpoint)
        host = site.add(command=program("ledger"), replica=url)
        host.get("/swap")
        parked = host.parked_with("one")
        assert (parked["local_copy"], parked["replication"]["rebuilds"]) == (False, 1)
        assert host.get() == ["imported", "one"]
        host.ask("park")
    assert "DELETE" in {method for method, _, _ in seen}


def test_the_apps_aws_variables_reach_the_app_and_neither_client_of_the_replica(
    s3, tmp_path, monkeypatch
):
    require_litestream()
    with gateway(s3) as (own, seen), gateway(s3) as (theirs, astray):
        (tmp_path / "aws").write_text(f"[default]\nendpoint_url = {theirs}\n")
        apps = {
            **{f"AWS_{it}": "apps" for it in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "PROFILE")},
            "AWS_SESSION_TOKEN": "apps",
            "AWS_REGION": "apps-1",
            **dict.fromkeys(("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), theirs),
            **dict.fromkeys(("AWS_REQUEST_PAYER", "AWS_SKIP_SIGNATURE"), "true"),
            "AWS_CONFIG_FILE": str(tmp_path / "aws"),
        }
        for name, value in apps.items():
            monkeypatch.setenv(name, value)
        try:
            host = Site(tmp_path / "site").add(replica=s3.url().replace(s3.endpoint, own))
            assert not host.parked_with("one")["local_copy"]
            assert host.get() == ["one"] and host.get("/env").items() >= apps.items()
        finally:
            kill_all_in(tmp_path)
    assert not astray
    for _, _, headers in seen:
        assert f"Credential={KEYS['LITESTREAM_ACCESS_KEY_ID']}/" in headers["Authorization"]
        assert "apps" not in str(headers) and "x-amz-request-payer" not in headers
