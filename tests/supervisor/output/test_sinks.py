"""Tailers, the spool, users' sinks and HTTP delivery, on real files and a real socket."""

import base64
import os
import shutil
import socket
import threading
import tracemalloc

import pytest
import trio

from durafold.supervisor.output import model, segments
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.output.config import Streams
from durafold.supervisor.output.lines import LONGEST_LINE, Origin, Position
from durafold.supervisor.output.model import output
from durafold.supervisor.output.spool import Spool
from tests.supervisor.output.site import MIB, NEVER_COMMITTING, QUICK, numbered, until

START = Position(0, 0)


def spool_of(session, committed=START):
    origin = Origin("web", session.generation, session.id, session.started_at, "stdout", "stdout")
    return Spool(origin, committed, 0)


def emptied(spool):
    batches = []
    while not spool.is_empty():
        batch, after = spool.first()
        batches.append(batch)
        spool.remove(after)
    return batches


def lines_of(batches):
    return [line for batch in batches for line in batch.lines]


def numbers_and_texts(batches):
    return [(line.number, line.text) for line in lines_of(batches)]


async def test_the_spool_holds_batches_with_their_session_byte_range_and_line_numbers(site):
    async with site.owner() as owner:
        session = await owner.open()
        site.write(b"one\ntw")
        await until(lambda: owner.stdout().offset == 4)
        site.write(rest := b"o\n" + numbered(3, 2500))
        await owner.retire()
        await owner.forgotten()
        assert owner.engine.pending_effects() == []
    batches = emptied(spool_of(session))
    assert {(it.session, it.started_at) for it in batches} == {(session.id, session.started_at)}
    assert [it.start for it in batches] == [0, *(it.end for it in batches[:-1])]
    assert [line.number for line in lines_of(batches)] == list(range(1, 2501))
    assert b"".join(line.data for line in lines_of(batches)) == b"one\ntw" + rest


async def test_each_generation_and_stream_is_numbered_from_one_under_its_key(site):
    batches, keys = [], Streams(stdout_key="app.out", stderr_key="app.err")
    async with site.owner(sink=batches.append, usual=keys) as owner:
        for generation in (1, 2):
            await owner.open(generation)
            site.write(b"a\nb\n", generation=generation)
            site.write(b"c\n", generation=generation, stream="stderr")
            await owner.retire(generation)
        await owner.forgotten()
    seen = sorted((it.generation, it.key, line.number) for it in batches for line in it.lines)
    each = [("app.err", 1), ("app.out", 1), ("app.out", 2)]
    assert seen == [(generation, *line) for generation in (1, 2) for line in each]
    assert len({it.session for it in batches}) == 2


async def test_an_idle_tailer_adds_no_event_and_does_not_poll(site, monkeypatch):
    async with site.owner(sink=lambda batch: None) as owner:
        await owner.open()
        await owner.open(name="silent")
        site.write(b"line\nunfinished")
        await until(lambda: owner.stdout().offset)
        looks, listing = [], segments.listing
        monkeypatch.setattr(segments, "listing", lambda it: looks.append(it) or listing(it))
        version, deadline = owner.engine.version(output, "web"), trio.current_time() + 30
        while True:
            looks.clear()
            await trio.sleep(1.1)  # Longer than the poll that stands in for a missing inotify.
            assert trio.current_time() < deadline
            if not looks:
                break
        assert owner.engine.version(output, "web") == version
        site.write(b"\n", name="silent")
        await owner.engine.wait(output, "silent", lambda it: it.sessions[0].streams[0].offset)


async def test_a_chatty_stream_adds_at_most_one_event_an_interval(site):
    batches = []
    async with site.owner(QUICK._replace(commit=0.3), sink=batches.append) as owner:
        began = trio.current_time()
        await owner.open()
        for count in range(1, 31):
            site.write(b"line\n")
            await until(lambda count=count: len(batches) == count)
        await until(lambda: owner.stdout().lines == 30)
        assert len(await owner.events(model.OffsetCommitted)) <= (trio.current_time() - began) / 0.3


def raises(batch):
    raise RuntimeError("password s3cret")


def yields(batch):
    yield batch


async def is_cancelled(batch):
    import asyncio

    await asyncio.sleep(3600)


@pytest.mark.parametrize(
    ("sink", "error"),
    [
        (raises, "RuntimeError at test_sinks.py"),
        (lambda batch: False, "returned False"),
        (lambda batch: exit(1), "ended by SystemExit"),
        (yields, "is a generator"),
        (is_cancelled, ""),
    ],
)
async def test_a_sink_that_refuses_or_is_cancelled_moves_no_offset_and_a_restart_resumes(
    site, sink, error
):
    async with site.owner(sink=sink, timeout=0.05 if sink is is_cancelled else 30) as owner:
        session = await owner.open()
        site.write(b"one\ntwo\n")
        await owner.retire()
        failure = await owner.failure()
        assert error in failure and "s3cret" not in failure and owner.stdout().offset == 0
    batches = []

    async def accept(batch):
        batches.append(batch)

    async with site.owner(sink=accept, timeout=29) as owner:
        await owner.forgotten()
    assert numbers_and_texts(batches) == [(1, "one"), (2, "two")]
    assert batches[0].session == session.id
    assert Captured("output/web/1", "stdout").read(0, 99).data == b"one\ntwo\n"


async def test_what_a_sink_accepted_before_it_refused_is_committed_and_never_repeated(site):
    batches = []
    async with site.owner(sink=lambda it: not batches and batches.append(it)) as owner:
        await owner.open()
        site.write(numbered(1, 1500))
        await owner.retire()
        await owner.failure()
        assert owner.stdout().lines == len(lines_of(batches)) == 1000


async def test_a_restart_tails_the_new_generation_while_the_old_one_drains(site):
    batches, entered, freed = [], threading.Event(), threading.Event()

    def slow_for_the_old(batch):
        if batch.generation == 1:
            entered.set()
            freed.wait(60)
        batches.append(batch)

    async with site.owner(sink=slow_for_the_old) as owner:
        await owner.open(1)
        site.write(b"old\n")
        await until(entered.is_set)
        await owner.retire(1)
        await owner.open(2)
        site.write(b"the new\n", generation=2)
        await until(lambda: owner.stdout(2).offset)
        assert owner.stdout(1).offset == 0
        freed.set()
        await until(lambda: len(owner.state.sessions) == 1)
        assert owner.stdout(2).offset == 8
    assert numbers_and_texts(batches) == [(1, "the new"), (1, "old")]


async def test_up_loads_a_sink_again_once_it_has_been_edited(site):
    module = site.folder / "my_sink.py"
    module.write_text("def other(batch): pass\n")
    async with site.owner(sink="my_sink:keep") as owner:
        await owner.open()
        site.write(b"one\n")
        assert await owner.failure() == "the module my_sink has no function keep"
        module.write_text("def keep(batch): open('kept', 'w').write(batch.lines[0].text)\n")
        os.utime(module, (1, 1))
        await owner.up()
        await until(lambda: owner.stdout().offset)
    assert (site.folder / "kept").read_text() == "one"


async def test_a_line_acknowledged_before_its_offset_was_committed_is_not_spooled_again(
    site, receiver
):
    async with site.owner(NEVER_COMMITTING, url=receiver.url) as owner:
        session = await owner.open()
        site.write(b"one\ntwo\n")
        await until(lambda: spool_of(session).index.removed == 8)
        assert spool_of(session).index.ranges == () and owner.stdout().offset == 0
    async with site.owner(url=receiver.url) as owner:
        await until(lambda: owner.stdout().offset == 8)
        site.write(b"three")
        await owner.retire()
        await owner.forgotten()
    assert [(it["line"], it["text"]) for it in receiver.records] == list(
        enumerate(["one", "two", "three"], 1)
    )


async def test_http_delivery_retries_across_restarts_and_stores_no_secret(site, receiver):
    receiver.status = 503
    async with site.owner(url=receiver.url, token="s3cret-token") as owner:
        session = await owner.open()
        site.write("é\n".encode() + b"\xff\nlast")
        await owner.retire()
        assert await owner.failure() == "the receiver answered with status 503"
        await until(lambda: receiver.refused > 1 and owner.stdout().drained)
        await owner.outputs.finish(owner.engine)
    async with site.owner(up=False) as owner:
        assert owner.stdout().delivered == 0
        receiver.status = 200
        await owner.forgotten()
    first, invalid, last = receiver.records
    assert first.pop("at") == pytest.approx(session.started_at, abs=60)
    assert first == {
        "type": "line",
        "process": "web",
        "generation": 1,
        "stream": "stdout",
        "key": "stdout",
        "session": session.id,
        "started_at": session.started_at,
        "line": 1,
        "offset": 0,
        "text": "é",
    }
    assert base64.b64decode(invalid["base64"]) == b"\xff"
    assert (last["line"], last["offset"], last["text"], last["partial"]) == (3, 5, "last", True)
    assert receiver.headers["Authorization"] == "Bearer s3cret-token"
    assert spool_of(session).index.ranges == ()
    files = (it for it in site.folder.rglob("*") if it.is_file())
    (telling,) = (it for it in files if b"s3cret" in it.read_bytes())
    assert telling == site.folder / segments.SETTINGS and telling.stat().st_mode & 0o777 == 0o600


async def test_a_receiver_that_is_silent_or_away_is_a_failure_that_names_no_address(site, receiver):
    receiver.status = None
    async with site.owner(url=receiver.url, timeout=0.05) as owner:
        await owner.open()
        site.write(b"one\n")
        assert await owner.failure() == "the receiver did not answer in 0.05 s"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with site.owner(url=f"http://127.0.0.1:{deaf.getsockname()[1]}/s3cret") as owner:
            assert await owner.failure() == "the receiver can't be reached: ConnectionRefusedError"


async def test_a_healthy_receiver_costs_no_events_and_recovery_resets_the_backoff(site, receiver):
    async with site.owner(url=receiver.url) as owner:
        await owner.open()
        for count in (1, 2, 3):
            site.write(b"line\n")
            await until(lambda count=count: len(receiver.records) == count)
        assert await owner.events(model.DeliveryAcknowledged) == []
        receiver.status = 500
        site.write(b"line\n")
        await owner.failure()
        receiver.status = 204
        await until(lambda: owner.stdout().delivered == 20)
        assert not any(it.failures for it in owner.engine.pending_effects())


async def test_a_receiver_may_ask_for_smaller_requests_and_for_a_pause(site, receiver):
    receiver.status, receiver.retry_after, receiver.most_bytes = 429, "600", 3000
    async with site.owner(url=receiver.url) as owner:
        session = await owner.open()
        site.write(numbered(1, 40))
        await owner.retire()
        await owner.failure()
        (waiting,) = (it for it in owner.engine.pending_effects() if it.failures)
        assert waiting.retry_at > session.started_at + 599
        receiver.status = 204
        await owner.engine.retry()
        await owner.forgotten()
    assert [(it["line"], it["text"].split()[0]) for it in receiver.records] == [
        (n, str(n)) for n in range(1, 41)
    ]


async def test_a_pause_that_a_healthy_receiver_asks_for_is_shown_and_retry_ends_it(site, receiver):
    async with site.owner(url=receiver.url) as owner:
        session = await owner.open()
        site.write(b"one\n")
        await until(lambda: receiver.records)
        receiver.status, receiver.retry_after = 429, "600"
        site.write(b"two\n")
        assert await owner.failure() == "the receiver answered with status 429"
        (waiting,) = (it for it in owner.engine.pending_effects() if it.failures)
        assert waiting.retry_at > session.started_at + 599 and receiver.refused == 1
        receiver.status = 204
        await owner.engine.retry()
        await until(lambda: receiver.texts() == ["one", "two"])


@pytest.mark.parametrize("ended", [True, False])
async def test_a_sink_that_replaces_a_url_gets_what_was_spooled_and_not_delivered(
    site, receiver, ended
):
    async with site.owner(url=receiver.url) as owner:
        session = await owner.open()
        site.write(numbered(1, 2))
        await until(lambda: spool_of(session).index.removed)
        receiver.status = 503
        site.write(numbered(3, 1500))
        if ended:
            await owner.retire()
        await until(lambda: (owner.stdout().lines, owner.stdout().drained) == (1500, ended))
    if not ended:
        site.write(numbered(1501, 1502))
        spool_of(session).take(final=False)  # Spooled, and then a crash before the commit.
        site.write(numbered(1503, 1504))
    async with site.owner(sink=lambda batch: False) as owner:
        await until(
            lambda: any("False" in (it.error or "") for it in owner.engine.pending_effects())
        )
        assert owner.stdout().delivered <= len(numbered(1, 2))
    batches = []
    async with site.owner(sink=batches.append, timeout=29) as owner:
        await owner.retire()
        await owner.forgotten()
    seen = [(line.number, int(line.text.split()[0])) for line in lines_of(batches)]
    assert seen == [(n, n) for n in range(3, 1501 if ended else 1505)]


async def test_undelivered_output_waits_if_the_settings_are_deleted(site, receiver):
    receiver.status = 503
    async with site.owner(url=receiver.url) as owner:
        await owner.open()
        site.write(b"one\n")
        await owner.retire()
    shutil.rmtree(site.folder / "specs")
    receiver.status = 204
    async with site.owner(url=receiver.url, up=False) as owner:
        await until(
            lambda: any("are gone" in (it.error or "") for it in owner.engine.pending_effects())
        )
        await owner.up()
        await owner.forgotten()
    assert receiver.texts() == ["one"]


async def test_every_byte_reaches_a_sink_and_a_very_long_line_takes_bounded_memory(site):
    data = b"\xff\xfe\0\r\n\n" + "€".encode() * (4 * MIB) + b"\n" + b"unterminated"
    site.write(data)
    size = 0

    def compare(batch):
        nonlocal size
        for line in batch.lines:
            assert line.offset == size and data.startswith(line.data, size)
            assert len(line.data) <= LONGEST_LINE + 1 and (size == 0 or "\ufffd" not in line.text)
            size += len(line.data)

    async with site.owner(sink=compare) as owner:
        tracemalloc.start()
        await owner.open()
        await owner.retire()
        await owner.forgotten()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert size == len(data) and peak < 4 * MIB


async def test_what_retention_drops_before_delivery_is_a_gap_and_the_rest_keeps_its_numbers(
    site, receiver
):
    receiver.status = 503
    async with site.owner(url=receiver.url, usual=Streams(MIB)) as owner:
        await owner.open()
        for first in range(1, 15000, 3000):
            site.write(numbered(first, first + 2999))
            await until(lambda first=first: owner.stdout().lines == first + 2999)
        receiver.status = 204
        await owner.retire()
        await owner.forgotten()
        recorded = await owner.events(model.GapRecorded)
    gap, *lines = receiver.records
    assert (gap["type"], gap["offset"], gap["bytes"]) == ("gap", 0, lines[0]["offset"])
    assert all(it["text"].startswith(f"{it['line']} ") for it in lines)
    assert [it["line"] for it in lines] == list(range(lines[0]["line"], 15001))
    kept_from = Captured("output/web/1", "stdout").spans()[0][0]
    assert {it.reason for it in recorded} == {"retention"}
    assert [0, *(it.end for it in recorded)] == [*(it.start for it in recorded), kept_from]
    assert 0 < gap["bytes"] - kept_from < 100


async def test_a_sink_hears_of_what_was_deleted_and_of_what_a_full_disk_cost(site):
    site.write(b"deleted\n")
    shutil.rmtree(site.folder / "output")
    site.write(b"kept\n")
    site.writer().give_up(70)
    batches = []
    async with site.owner(sink=batches.append) as owner:
        await owner.open()
        await owner.retire(lost_bytes=70)
        await owner.forgotten()
        gaps = sorted((it.reason, it.start, it.end) for it in await owner.events(model.GapRecorded))
    assert [(it.missing, it.start, it.end) for it in batches] == [(8, 8, 13), (70, 83, 83)]
    assert numbers_and_texts(batches) == [(1, "kept")]
    assert gaps == [("deleted", 0, 8), ("disk_full", 0, 70)]


@pytest.mark.parametrize("index", [b"", b"[1]"])
def test_a_damaged_index_is_a_gap_and_numbering_goes_on_from_the_log(site, index):
    site.write(b"one\ntwo\n")
    (site.folder / "output/web/1/stdout.spool").write_bytes(index)
    spool = spool_of(model.Session(1, "id", 5.0, ()), committed=Position(4, 1))
    spool.take(final=True)
    (batch,) = emptied(spool)
    assert (batch.missing, numbers_and_texts([batch])) == (4, [(2, "two")])
