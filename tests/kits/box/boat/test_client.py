"""The Boat client, against answers that the simulator would never give."""

import contextlib
import json
import socket
import socketserver
import threading

import httpx
import pytest

from durafold import UsageError
from durafold.box import Boat, ProviderError
from durafold.kits.box.boat import wire
from durafold.kits.box.boat.wire import MESSAGE_CHARACTERS, scrub

KEY = "boat_7Qx2LmN9pR4sT6vW8yZ1aB3c"
ID = "bx_23456789"


class Canned(socketserver.StreamRequestHandler):
    def handle(self):
        head = list(iter(self.rfile.readline, b"\r\n"))
        lengths = [int(line[15:]) for line in head if line.lower().startswith(b"content-length:")]
        self.rfile.read(sum(lengths))
        self.server.requests.append(head[0].decode())
        with contextlib.suppress(OSError):
            self.wfile.write(self.server.answers.pop(0))


@pytest.fixture
def server():
    with socketserver.TCPServer(("127.0.0.1", 0), Canned) as server:
        server.answers, server.requests = [], []
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def told(server):
    def client(*answers):
        server.answers += answers
        return Boat(KEY, server.url + "/api/v1/")

    return client


def answer(status, body, *headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = [f"HTTP/1.1 {status} X", f"Content-Length: {len(content)}", *headers, "", ""]
    return "\r\n".join(head).encode() + content


async def failure(call):
    with pytest.raises(ProviderError) as raised:
        await call
    return raised.value


@pytest.mark.parametrize(
    "reply",
    [
        answer(202, {"ok": True}),
        answer(202, {"ok": True, "sandbox": {"id": "../limits"}}),
        answer(202, {"ok": False, "sandbox": {"id": ID}}),
        answer(202, b"<html>"),
        answer(202, b"[" * 100_000),
        answer(202, {"ok": True, "sandbox": {"id": ID}})[:-5],
        answer(202, b"not gzip", "Content-Encoding: gzip"),
        answer(408, {}),
        answer(504, b"<html>"),
        answer(307, b"", "Location: /elsewhere"),
        answer(409, {"error": {"code": "idempotency_in_progress"}}),
        f"no HTTP at all {KEY}\r\n\r\n".encode(),
    ],
    ids=range(12),
)
async def test_an_answer_that_proves_nothing_leaves_a_create_unknown(server, told, reply):
    error = await failure(told(reply).create("k", "{}"))
    assert (error.verdict, error.code) == ("unknown", "provider_unavailable")
    assert KEY not in str(error) and len(server.requests) == 1


async def test_an_answer_past_the_size_limit_is_cut_off(told):
    error = await failure(told(answer(200, b" " * (wire.ANSWER_BYTES + 1))).look(ID))
    assert "longer than 8 MiB" in str(error)


async def test_a_request_that_could_not_connect_is_known_to_have_done_nothing():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        boat = Boat(KEY, f"http://127.0.0.1:{reserved.getsockname()[1]}")
        error = await failure(boat.run(ID, "true", 1))
    assert error.verdict == "later" and "Connection refused" in str(error)


@pytest.mark.parametrize(
    ("seconds", "body", "headers"),
    [
        (7, {}, ["Retry-After: 7"]),
        (
            90,
            {},
            ["Retry-After: Fri, 01 Jan 2021 00:01:30 GMT", "Date: Fri, 01 Jan 2021 00:00:00 GMT"],
        ),
        (12, {"retryAfterSeconds": 12}, ["Retry-After: 3"]),
        (5, {"error": {"details": {"retryAfterSeconds": 5}}}, []),
        (4, {"retryAfter": 4}, []),
        (86400, {"retryAfter": 10**400}, ["Retry-After: 1e30"]),
        (0, {"retryAfterSeconds": "soon"}, ["Retry-After: nan"]),
        (0, {"retryAfterSeconds": -1}, ["Retry-After: Fri, 01 Jan 99999 00:00:00 GMT"]),
    ],
)
async def test_retry_after_is_read_wherever_boat_may_put_it(told, seconds, body, headers):
    error = await failure(told(answer(429, body, *headers)).create("k", "{}"))
    assert (error.verdict, error.retry_after) == ("refused", seconds)


@pytest.mark.parametrize("status", [400, 403])
async def test_a_trial_refusal_is_known_by_its_code_and_offers_only_a_shorter_ttl(told, status):
    refusal = answer(status, {"ok": False, "code": "trial_auto_stop_required"})
    boat = told(refusal, refusal)
    assert (await failure(boat.create("k", boat.body(28800)))).instead == boat.body(7200)
    assert (await failure(boat.create("k", boat.body(7200)))).instead is None


@pytest.mark.parametrize(
    ("phase", "reply"),
    [
        ("gone", answer(404, {"ok": False})),
        ("gone", answer(410, {"ok": False})),
        ("gone", answer(200, {"sandbox": {"id": ID, "state": "cancelled", "error": "full"}})),
        ("starting", answer(200, {"sandbox": {"id": ID, "state": "hibernating"}})),
        ("ready", answer(200, {"sandbox": {"id": ID, "state": "running", "name": 5}})),
    ],
    ids=range(5),
)
async def test_a_box_is_read_from_the_fewest_fields(told, phase, reply):
    assert (await told(reply).look(ID)).phase == phase


@pytest.mark.parametrize(
    "reply",
    [answer(404, b"<html>"), answer(200, {"sandbox": {"id": "bx_other", "state": "cancelled"}})],
    ids=range(2),
)
async def test_a_gateways_404_or_another_boxs_state_is_no_sighting(told, reply):
    await failure(told(reply).look(ID))


async def test_an_operation_on_another_box_confirms_nothing_and_a_new_stage_is_waited_out(told):
    foreign = answer(
        200, {"operation": {"id": "op", "targetId": "bx_other", "status": "completed"}}
    )
    novel = answer(200, {"operation": {"status": "blocked", "stage": "waiting_for_restore"}})
    boat = told(foreign, foreign, novel)
    assert await boat.delete(ID) is None
    await failure(boat.deleting(ID, "op"))
    assert await boat.deleting(ID, "op") == "blocked (waiting_for_restore)"


async def test_pages_are_followed_by_cursor_alone_and_a_loop_is_an_error(server, told):
    def page(id, cursor=None):
        info = {"pageInfo": {"nextCursor": cursor}} if cursor else {}
        return answer(200, {"sandboxes": [{"id": id, "name": "a"}, {"id": "z"}, None], **info})

    boat = told(page("one", "x&y=1 #"), page("two"), page("one", "same"), page("one", "same"))
    assert [it.box_id for it in await boat.search("a")] == ["one", "two"]
    assert "cursor=x%26y%3D1" in server.requests[1]
    assert "had not ended" in str(await failure(boat.search("a")))


async def test_output_that_ends_in_half_a_character_is_still_a_result(told):
    result = await told(answer(200, {"exitCode": 0, "stdout": "cat \ud83d"})).run(ID, "cat x", 1)
    assert (result.outcome, result.stdout) == ("finished", "cat ?")


async def test_a_409_for_a_resume_keeps_its_reason(told):
    error = await failure(told(answer(409, {"code": "odd", "message": "No room."})).resume(ID))
    assert error.verdict == "refused" and str(error).endswith("(HTTP 409 odd): No room.")


@pytest.mark.parametrize(
    ("state", "status", "phase", "failing"),
    [
        ("ready", "pending", "stopping", False),
        ("running", "failing", "stopping", True),
        ("archiving", "failing", "stopping", True),
        ("ready", "superseded", "ready", False),
        ("ready", "completed", "ready", False),
        ("archived", "failing", "stopped", False),
    ],
)
async def test_a_box_with_an_unfinished_stop_is_not_ready(told, state, status, phase, failing):
    sandbox = {"id": ID, "state": state, "stop": {"status": status, "error": "no snapshot"}}
    seen = await told(answer(200, {"sandbox": sandbox})).look(ID)
    assert (seen.phase, seen.stop_failing, "no snapshot" in seen.detail) == (
        phase,
        failing,
        failing,
    )


@pytest.mark.parametrize(
    ("deadline", "ttl", "expiring"),
    [
        ("2001-01-01T00:59:00.000Z", 28800, True),
        ("2001-01-01T01:01:00.000Z", 28800, False),
        ("2001-01-01T02:01:00+02:00", 600, True),
        ("2001-01-01T00:06:00Z", 600, False),
        ("2001-01-01T00:01:00Z", None, True),
        (None, None, False),
        ("soon", 600, False),
    ],
)
async def test_a_boxs_time_is_measured_on_boats_clock(told, deadline, ttl, expiring):
    sandbox = {"id": ID, "state": "idle", "archiveAfter": deadline, "ttlSeconds": ttl}
    reply = answer(200, {"sandbox": sandbox}, "Date: Mon, 01 Jan 2001 00:00:00 GMT")
    assert (await told(reply).look(ID)).expiring is expiring


async def test_requests_add_nothing_to_an_info_log_and_the_applications_own_still_do(sim, caplog):
    caplog.set_level("INFO")
    await Boat(KEY, sim.base_url).search("")
    assert not caplog.records
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        await client.get(sim.base_url)
    assert [it.name for it in caplog.records] == ["httpx"]


async def test_loopback_is_never_reached_through_a_proxy(server, sim, monkeypatch):
    for name in ("HTTP_PROXY", "ALL_PROXY", "http_proxy"):
        monkeypatch.setenv(name, server.url)
    assert await Boat(KEY, sim.base_url).search("") == []
    assert not server.requests


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"bad key {KEY}.", "bad key [secret]."),
        (f"bad key {KEY[:18]}...", "bad key [secret]..."),
        ("try box_9fK2mQ7xLp3Zr8Tw1 or Bearer abcdefghijklmnop", "try [secret] or [secret]"),
        ("open wss://d.invalid/v?token=abc now", "open [link] now"),
        ("pay at https://boat.invalid/billing.", "pay at https://boat.invalid/billing."),
        ("boat_direct_failed_again\n\x1b[2J\ud800", "boat_direct_failed_again \\x1b[2J\\ud800"),
        ("x " * 9000, "x " * (MESSAGE_CHARACTERS // 2 - 2) + "x..."),
    ],
    ids=range(7),
)
def test_what_boat_says_is_made_fit_to_store(text, kept):
    assert scrub(text, KEY) == kept


def test_an_account_is_a_key_at_a_service_and_gives_neither_away():
    # These clients are never called.
    one = Boat(KEY, "https://one.invalid/api/v1")
    assert one.account == Boat(f" {KEY}\n", "https://ONE.invalid/api/v1/").account
    others = ["https://two.invalid/api/v1", "https://one.invalid/v2", "http://127.0.0.1:1/api/v1"]
    accounts = {Boat(KEY, url).account for url in others}
    accounts |= {one.account, Boat("boat_other", "https://one.invalid/api/v1").account}
    assert len(accounts) == 5 and KEY not in repr(one)
    assert Boat(KEY, "http://localhost:2/api/v1").account in accounts


@pytest.mark.parametrize(
    ("key", "url"),
    [
        ("", "http://127.0.0.1:1"),
        (f"{KEY}\r\nX-Evil: 1", "http://127.0.0.1:1"),
        (f"{KEY}é", "http://127.0.0.1:1"),
        (KEY, KEY),
        (KEY, None),
        (KEY, "http://far.invalid/api/v1"),
        (KEY, f"https://me:{KEY}@far.invalid"),
        (KEY, "https://far.invalid/?org=x"),
        (KEY, "http://127.0.0.1:99999"),
        (KEY, "http://[::1"),
    ],
)
def test_a_bad_key_or_url_is_refused_without_being_repeated(key, url):
    with pytest.raises(UsageError) as raised:
        Boat(key, url)
    assert KEY not in str(raised.value)


def test_an_empty_base_url_does_not_fall_through_to_the_real_service(monkeypatch):
    monkeypatch.setenv("BOAT_API_KEY", KEY)
    monkeypatch.setenv("BOAT_BASE_URL", "")
    with pytest.raises(UsageError, match="base URL"):
        Boat.from_env()
