"""A real S3 server on loopback: SeaweedFS."""

import contextlib
import json
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import httpx
import pytest

from tests.support.ports import free_ports
from tests.support.programs import eventually

KEYS = {
    "LITESTREAM_ACCESS_KEY_ID": "AKIDOFTHEDURAFOLDTESTS",
    "LITESTREAM_SECRET_ACCESS_KEY": "a-secret-that-no-log-may-hold",
}
_SERVERS = ("master", "volume", "filer", "s3")


class Seaweed:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"

    def url(self, bucket="tests"):
        """Of a store that nobody has used."""
        return f"s3://{bucket}/{uuid.uuid4().hex}?endpoint={self.endpoint}&region=us-east-1"


@contextlib.contextmanager
def serving(folder):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not installed")
    access, secret = KEYS.values()
    credentials = [{"accessKey": access, "secretKey": secret}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{server}.port{kind}" for server in _SERVERS for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    argv = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
        *("-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=32"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        open(folder / "weed.log", "wb") as log,
        subprocess.Popen(argv, cwd=folder, stdout=log, stderr=log) as weed,
    ):
        try:
            eventually(lambda: _takes_a_file(weed, ports), 100)
            yield Seaweed(ports["s3.port"])
        finally:
            weed.kill()
            for server in _SERVERS:  # No option moves these.
                port = ports[f"{server}.port.grpc"]
                Path(f"/tmp/seaweedfs-{server}-grpc-{port}.sock").unlink(missing_ok=True)


def _takes_a_file(weed, ports):
    """The file makes the bucket."""
    assert weed.poll() is None, "SeaweedFS has exited: see weed.log"
    try:
        socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
        url = f"http://127.0.0.1:{ports['filer.port']}/buckets/tests/first"
        return httpx.put(url, content=b"x" * 4096, trust_env=False, timeout=30).is_success
    except (OSError, httpx.HTTPError):
        return False
