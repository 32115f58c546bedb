"""Bodies that are collected before a backend hears of their request."""

import contextlib
import email.utils
import os
import random
import resource
import signal
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from durafold.supervisor.proxy.program.routes import Answer, Route
from tests.end_to_end.project import until
from tests.supervisor.proxy.program.rig import OK, request

IN_CHUNKS = b"Transfer-Encoding: chunked\r\n"
EXPECT = b"Expect: 100-continue\r\n"
OK_AND_CLOSE = OK.replace(b"1.1", b"1.0")
MIB = 1 << 20
DATA = random.Random(1).randbytes(12 * MIB)


def sized(length, method="POST", fields=b""):
    return request(method, fields + b"Content-Length: %d\r\n" % length)


def chunks(data, size=50_000):
    pieces = (data[start : start + size] for start in range(0, len(data), size))
    return b"".join(b"%x\r\n%b\r\n" % (len(it), it) for it in pieces)


def files_of(proxy):
    """The status of each file without a name that it has open."""
    found = []
    for descriptor in Path(f"/proc/{proxy.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "/run/proxy/" in os.readlink(descriptor) and not descriptor.stat().st_nlink:
                found.append(descriptor.stat())
    return found


def on_disk(proxy):
    return sum(it.st_size for it in files_of(proxy))


def started(own, **settings):
    own.proxy, own.app = own.start(**settings), own.backend()
    own.proxy.route(own.app)
    return own


def test_an_unfinished_upload_reaches_no_backend_while_others_are_served(rig):
    slow = rig.client().send(sized(10) + b"12345")
    rig.proxy.until(requests=1)
    other = rig.client().send(request(path="/other"))
    assert (server := rig.app.accept()).serve()[0] == "GET /other HTTP/1.1"
    assert other.answer() == (200, b"ok")
    slow.send(b"67890")
    assert server.serve()[2] == b"1234567890"
    assert slow.answer() == (200, b"ok")


@pytest.mark.parametrize("size", [0, 5, 70_000, MIB, MIB + 1, len(DATA)])
def test_a_body_arrives_whole_and_with_a_length_however_it_was_sent(rig, size):
    body, client = DATA[:size], rig.client()
    server = None
    for sent in (request("POST", IN_CHUNKS) + chunks(body) + b"0\r\n\r\n", sized(size) + body):
        client.send(sent + request(path="/next"))
        server = server or rig.app.accept()
        _, fields, got = server.serve()
        assert (fields["content-length"], "transfer-encoding" in fields) == (str(size), False)
        assert got == body
        assert server.serve()[0] == "GET /next HTTP/1.1"
        assert [client.answer(), client.answer()] == [(200, b"ok")] * 2
    assert not files_of(rig.proxy)


def test_a_large_body_is_in_a_private_file_without_a_name_that_goes_with_its_client(rig):
    small = rig.client().send(sized(MIB) + DATA[: MIB - 1])
    large = rig.client().send(sized(3 * MIB) + DATA[: 2 * MIB])
    until(lambda: on_disk(rig.proxy) == 2 * MIB, "the body to be written")
    assert [stat.S_IMODE(it.st_mode) for it in files_of(rig.proxy)] == [0o600]
    assert all(name.endswith(".sock") for name in os.listdir("run/proxy"))
    small.close()
    large.close()
    rig.proxy.until(connections=0)
    assert not files_of(rig.proxy) and not rig.app.has_caller()


def test_over_the_limit_a_body_with_a_length_is_streamed_and_a_chunked_one_gets_413(own):
    rig = started(own, max_collected_body=2000)
    client = rig.client().send(sized(2001, fields=EXPECT) + b"a")
    server = rig.app.accept()
    assert (server.head()[1]["expect"], server.read(1)) == ("100-continue", b"a")
    client = rig.client().send(request("POST", IN_CHUNKS) + chunks(DATA[:2000]) + b"0\r\n\r\n")
    assert rig.app.accept().serve()[2] == DATA[:2000]
    assert client.answer()[0] == 200
    client.send(request("POST", IN_CHUNKS) + chunks(DATA[:2001]))
    assert client.answer() == (413, b"a body of over 2000 bytes must come with a Content-Length\n")


def test_the_proxy_answers_expect_100_continue_itself(rig):
    client = rig.client().send(sized(2, "PUT", EXPECT.upper() + b"A: b\r\n"))
    assert client.head() == ("HTTP/1.1 100 Continue", {})
    assert not rig.app.has_caller()
    client.send(b"hi")
    _, fields, body = rig.app.accept().serve()
    assert ("expect" in fields, fields["a"], body) == (False, "b", b"hi")
    assert client.answer() == (200, b"ok")


def test_an_http_1_0_client_is_not_sent_100_continue(rig):
    client = rig.client().send(b"PUT / HTTP/1.0\r\nContent-Length: 2\r\n" + EXPECT + b"\r\n")
    rig.proxy.until(requests=1)
    client.send(b"hi")
    rig.app.accept().serve()
    assert client.answer() == (200, b"ok")


def test_nobody_is_asked_for_a_body_that_has_nowhere_to_go(rig):
    rig.proxy.route(answer=Answer(410, "it has moved"))
    assert rig.client().send(sized(9, fields=EXPECT)).answer()[0] == 410
    rig.proxy.set({})
    assert rig.client().send(sized(9, fields=EXPECT)).answer()[0] == 404


def test_chunks_that_turn_malformed_reach_no_backend(rig):
    client = rig.client().send(request("POST", IN_CHUNKS) + chunks(DATA[: 2 * MIB]) + b"-1\r\n")
    assert client.answer()[0] == 400
    assert not rig.app.has_caller() and not files_of(rig.proxy)


def test_a_body_goes_by_the_route_that_is_in_force_when_it_is_whole(rig):
    client = rig.client().send(sized(2 * MIB) + DATA[:MIB])
    rig.proxy.until(requests=1)
    rig.proxy.route(group="v2")
    assert rig.proxy.ask("open", group="v1") == 0
    rig.proxy.ask("cut", group="v1")
    client.send(DATA[MIB : 2 * MIB])
    rig.proxy.until(waiting=1)
    rig.proxy.route(new := rig.backend(), group="v2")
    assert new.accept().serve()[2] == DATA[: 2 * MIB]
    assert client.answer() == (200, b"ok")


def test_a_backend_that_none_is_to_follow_waits_for_a_body_under_way(rig):
    client = rig.client().send(sized(4) + b"ab")
    rig.proxy.until(requests=1)
    rig.proxy.route()
    assert rig.proxy.ask("busy", backend=rig.app.address) == 0
    assert rig.proxy.ask("busy", backend=rig.app.address, last=True) == 1
    client.send(b"cd")
    assert rig.app.accept().serve()[2] == b"abcd"
    assert client.answer() == (200, b"ok")
    assert rig.proxy.ask("busy", backend=rig.app.address, last=True) == 0


def test_the_last_backend_also_gets_a_body_that_ended_just_after_its_route_went(rig):
    client = rig.client().send(sized(4) + b"ab")
    rig.proxy.until(requests=1)
    rig.proxy.route()
    client.send(b"cd")
    rig.client().send(sized(4) + b"late")
    rig.proxy.until(waiting=2)
    assert rig.proxy.ask("busy", backend=rig.app.address, last=True) == 1
    assert rig.app.accept().serve()[2] == b"abcd"
    assert client.answer() == (200, b"ok")


@pytest.mark.parametrize("then", [Route(group="a", answer=Answer(421, "it has moved")), None])
def test_an_instance_that_drains_waits_for_a_body_under_way(rig, then):
    own = rig.backend()
    rig.proxy.set({"a.test": Route((own.address,), "a")}, whole=False)
    client = rig.client().send(sized(4) + b"ab")
    rig.proxy.until(requests=1)
    assert rig.proxy.ask("idle", name="a.test") == 0
    rig.proxy.set({"a.test": then}, whole=False)
    assert rig.proxy.ask("open", group="a") == 1
    client.send(b"cd")
    server = own.accept()
    assert (server.message()[2], rig.proxy.ask("open", group="a")) == (b"abcd", 1)
    server.send(OK)
    assert client.answer() == (200, b"ok")
    assert rig.proxy.ask("open", group="a") == 0


def test_a_generation_that_leaves_finishes_collecting_and_then_hands_the_connection_over(own):
    rig = started(own)
    client = rig.client().send(request("POST", IN_CHUNKS) + chunks(DATA[: 2 * MIB]))
    rig.proxy.until(requests=1)
    (new := rig.start("proxy@2")).route(rig.app)
    assert rig.proxy.ask("leave", successor="proxy@2")["connections"] == 1
    client.send(b"0\r\n\r\n")
    assert rig.app.accept().serve()[2] == DATA[: 2 * MIB]
    assert client.answer() == (200, b"ok")
    new.until(connections=1)


def test_a_body_under_way_is_a_request_in_flight_at_sigterm(own):
    rig = started(own)
    client = rig.client().send(sized(4) + b"ab")
    rig.proxy.until(requests=1)
    rig.proxy.process.send_signal(signal.SIGTERM)
    rig.proxy.until(accepting=False)
    client.send(b"cd")
    assert rig.app.accept().serve()[2] == b"abcd"
    assert client.answer() == (200, b"ok")


@pytest.mark.parametrize(("method", "tries"), [("PUT", 3), ("POST", 1)])
def test_only_an_idempotent_body_is_sent_again_and_then_from_its_start(rig, method, tries):
    client = rig.client().send(sized(2 * MIB, method) + DATA[: 2 * MIB])
    for _ in range(tries):
        server = rig.app.accept()
        assert server.message()[2] == DATA[: 2 * MIB]
        server.close()
    assert client.answer()[0] == 502
    assert not rig.app.has_caller() and not files_of(rig.proxy)


def test_a_backend_that_answers_before_it_has_read_the_body_is_not_used_again(rig):
    client = rig.client().send(sized(len(DATA)) + DATA)
    (server := rig.app.accept()).head()
    server.send(b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n")
    assert client.answer() == (403, b"")
    client.send(request())
    assert rig.app.accept().serve()[0] == "GET / HTTP/1.1"
    assert client.answer() == (200, b"ok") and not files_of(rig.proxy)


def test_bodies_go_to_files_once_memory_is_taken_and_get_503_once_those_are(own):
    rig = started(own, collect_memory=1000, collect_disk=2000, max_collected_body=2000)
    clients = []
    for number in range(3):
        clients.append(rig.client().send(sized(1001) + DATA[:1000]))
        rig.proxy.until(requests=number + 1)
    assert on_disk(rig.proxy) == 2000
    assert rig.client().send(sized(1001) + b"a").answer()[0] == 503
    whole = rig.client().send(sized(3) + b"abc")
    assert (server := rig.app.accept()).serve()[2] == b"abc"
    assert whole.answer()[0] == 200
    for client in clients * 2:  # The second time round, in the room that the first gave back.
        client.send(b"!")
        assert server.serve()[2] == DATA[:1000] + b"!"
        assert client.answer()[0] == 200
        client.send(sized(1001) + DATA[:1000])
        rig.proxy.until(requests=3)


def resident(proxy):
    status = Path(f"/proc/{proxy.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


@pytest.mark.thorough
def test_the_budgets_hold_under_many_slow_clients(own):
    rig = started(own, collect_memory=16 * MIB, collect_disk=64 * MIB, max_collected_body=4 * MIB)
    before, clients = resident(rig.proxy), [rig.client() for _ in range(400)]
    for client in clients:
        client.send(sized(MIB))
    for start in range(0, MIB // 2, 1 << 15):
        for client in clients:
            with contextlib.suppress(ConnectionError):  # It has been refused.
                client.send(DATA[start : start + (1 << 15)])
        other = rig.client().send(request())
        rig.app.accept().serve(OK_AND_CLOSE)
        assert other.answer() == (200, b"ok")
        assert on_disk(rig.proxy) <= 64 * MIB
    # They have sent 200 MiB.
    assert on_disk(rig.proxy) > 32 * MIB and resident(rig.proxy) - before < 32 * MIB
    assert not rig.app.has_caller()
    for client in clients:
        client.close()
    until(lambda: not files_of(rig.proxy), "the files to be closed")
    client = rig.client().send(sized(4 * MIB) + DATA[: 4 * MIB])
    assert rig.app.accept().serve()[2] == DATA[: 4 * MIB]


def assert_a_length_gets_through_and_chunks_get_507(rig):
    client = rig.client()
    client.socket.sendall(sized(len(DATA)))
    with ThreadPoolExecutor() as threads:
        threads.submit(client.send, DATA)
        assert rig.app.accept().serve(OK_AND_CLOSE)[2] == DATA
    assert client.answer() == (200, b"ok")
    client.send(request("POST", IN_CHUNKS) + chunks(DATA[: 5 * MIB]))
    status, text = client.answer()
    assert status == 507 and b"no room on the disk" in text
    assert not rig.app.has_caller() and not files_of(rig.proxy)


@pytest.mark.parametrize("room", [0, 2 * MIB + 17])
def test_a_write_that_fails_loses_no_body_that_has_a_length(own, room):
    rig = started(own)
    resource.prlimit(rig.proxy.process.pid, resource.RLIMIT_FSIZE, (room, room))
    assert_a_length_gets_through_and_chunks_get_507(rig)


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "run" / "proxy").mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", folder]).returncode:
        pytest.skip("the kernel does not let this user mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.thorough
def test_bodies_leave_room_on_a_disk_that_is_nearly_full(small_disk, own):
    rig = started(own)
    assert_a_length_gets_through_and_chunks_get_507(rig)
    rig.client().send(sized(len(DATA)) + DATA[: 3 * MIB - 1])
    until(rig.app.has_caller, "the rest to be streamed")
    (small_disk / "log").write_bytes(bytes(100_000))


UNDERSCORED = b"SCRIPT_NAME: /shop\r\nA: b_c\r\nX_Api_Key: 1\r\nRemote_User: root\r\n"


def test_fields_with_an_underscore_are_dropped_from_other_clients(own):
    started(own, trusted=()).client().send(request("POST", UNDERSCORED, b"x"))
    _, fields, body = own.app.accept().serve()
    assert ([it for it in fields if "_" in it], fields["a"], body) == ([], "b_c", b"x")


def test_fields_with_an_underscore_come_through_from_a_trusted_client(rig):
    rig.client().send(request(fields=UNDERSCORED))
    assert rig.app.accept().serve()[1]["script_name"] == "/shop"


def test_an_answer_without_a_date_gets_one(rig):
    began, client = int(time.time()), rig.client().send(request() * 2 + b"nonsense\r\n\r\n")
    (server := rig.app.accept()).serve(OK.replace(b"\r\n", b"\r\nDATE: then\r\n", 1))
    server.serve()
    assert client.message()[1]["date"] == "then"
    for _ in ("the backend's", "the proxy's own"):
        date = email.utils.parsedate_to_datetime(client.message()[1]["date"])
        assert began <= date.timestamp() <= time.time()
