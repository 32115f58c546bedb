"""The recipe in tls.md, with the real Caddy on loopback and its data in the test's folder."""

import contextlib
import json
import shutil
import socket
import ssl

import pytest

from tests.docs.pages import blocks
from tests.docs.reader import Reader, commands
from tests.end_to_end.project import program, until
from tests.supervisor.proxy.program.rig import UPGRADE, Wire, request
from tests.support.ports import OWN_LOOPBACK

CLAIMS = ("X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Ssl", "X-Real-IP", "Forwarded")
LIES = "".join(f"{it}: 192.0.2.1\r\n" for it in (*CLAIMS, "SCRIPT_NAME")).encode()
TELLER = f"""
[process.teller]
policy = "proxied"
route = "localhost/tell"
command = {json.dumps(program("telling_web", "teller"))}
"""


@pytest.mark.thorough
def test_behind_caddy_the_application_sees_https_and_the_clients_address(tmp_path):
    if missing := [it for it in ("caddy", "curl") if not shutil.which(it)]:
        pytest.skip(f"{missing[0]} is not installed")
    config, caddyfile, session = blocks("tls.md")
    for line in ("admin off", "skip_install_trust", "bind 127.0.0.1", "tls internal"):
        assert line in caddyfile.text, "Caddy would reach beyond this test"
    *start, (down, _) = commands(session)
    with Reader(tmp_path) as reader:
        logged = config.text.replace("[proxy]\n", "[proxy]\naccess_log = true\n")
        reader.save("durafold.toml", logged + TELLER)
        reader.follow(caddyfile)
        for command, output in start:
            reader.run(command, output or None)
        root = tmp_path / ".local/share/caddy/pki/authorities/local/root.crt"
        port, context = int(reader.stand_ins["8443"]), ssl.create_default_context(cafile=root)
        host = f"localhost:{port}"

        def ask(fields):
            raw = socket.create_connection(("127.0.0.1", port), source_address=(OWN_LOOPBACK, 0))
            wire = Wire(context.wrap_socket(raw, server_hostname="localhost"))
            reader.enter_context(contextlib.closing(wire))
            return wire.send(request(fields=fields, host=host, path="/tell"))

        tunnel = ask(LIES + UPGRADE)
        assert " 101 " in tunnel.head()[0]
        frame = tunnel.read(int.from_bytes(tunnel.read(4)[2:]))
        assert tunnel.send(b"echo").read(4) == b"echo"
        tunnel.close()
        for told in (ask(LIES).answer()[1], frame):
            seen = {"x-forwarded-proto": "https", "x-forwarded-for": OWN_LOOPBACK, "host": host}
            assert seen.items() <= json.loads(told).items() and b"192.0.2.1" not in told
        until(lambda: reader.run("durafold logs proxy@1").count(f"{OWN_LOOPBACK} - - [") == 2)
        reader.run(down)
