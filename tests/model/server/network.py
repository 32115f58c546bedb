"""A relay between one engine and PostgreSQL that delays, loses and reorders whole calls.

It knows the wire protocol, and nothing of the engine's classes. A call is all up to a Sync.
"""

import contextlib
import socket
import struct
import threading
import time
from collections import Counter

MISHAPS = {
    "request lost": 2,
    "answer lost": 4,
    "late": 4,  # The engine is told that the connection is lost, and the call arrives afterwards.
    "stall": 2,  # Between two statements, with the transaction open.
    "freeze": 1,  # Nothing of this engine's arrives for more than a lease, and then all does.
    "freeze within": 1,  # The same, from the middle of a transaction.
    "blackout": 0.5,  # A late call, and no connection for long enough to give up on its outcome.
}
_LONG, _MOST_LONG = ("freeze", "freeze within", "blackout"), 2
"""For each link, or a history would be mostly waiting."""
_RISKY = (b"commit_batch", b"trade_effects", b"require_session")
_RISKIER = 4


class Link:
    """`weather` has `lease`, `is_pooled`, `rate`, `mishaps`, `aim` and `jitter`."""

    def __init__(self, target, weather, random):
        self.played = Counter()
        self._target, self._weather, self._random = target, weather, random
        self._frozen_until = self._dark_until = 0.0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._threads = [], []
        self._to_hold = self._held = self._before = None
        self._spawn(self._accept)

    def hold(self, words, until):
        """Makes the next call with these words late. It runs just before the next with `until`."""
        self._to_hold = words, until

    def before(self, words, action):
        """Keeps the next call with these words waiting for `action`."""
        self._before = words, action

    def close(self):
        self._release()
        _hang_up(self._listener)
        self._threads[0].join()
        for it in self._sockets:
            _hang_up(it)
        for it in self._threads:
            it.join()
        self._listener.close()

    def _spawn(self, work, *args):
        def run():
            with contextlib.suppress(OSError, EOFError):
                work(*args)

        self._threads.append(thread := threading.Thread(target=run, daemon=True))
        thread.start()
        return thread

    def _accept(self):
        while True:
            self._sockets.append(client := self._listener.accept()[0])
            self._spawn(self._serve, client)

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for it in (client, server):
                it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = [client]
            answering = self._spawn(self._answer, server, back)
            try:
                with client.makefile("rb") as stream:
                    size = _take(stream, 4)
                    server.sendall(size + _take(stream, int.from_bytes(size) - 4))
                    call = []
                    while back:
                        call.append(message := _message(stream))
                        if message[:1] == b"S":
                            self._carry(call, server, back)
                        elif message[:1] in b"pXQH":
                            server.sendall(b"".join(call))
                        else:
                            continue
                        call = []
            finally:
                _hang_up(server, socket.SHUT_WR)  # It still runs what it has been sent.
                answering.join()

    def _answer(self, server, back):
        """To the client, for as long as `back` has it."""
        client = back[0]
        try:
            with server.makefile("rb") as stream:
                while (message := _message(stream))[:1] != b"Z":
                    if message[:1] == b"K" and self._weather.is_pooled:
                        message = message[:5] + struct.pack(">i", 1) + message[9:]
                    client.sendall(message)
                client.sendall(message)
                while data := stream.read1():
                    with contextlib.suppress(OSError):
                        for it in list(back):
                            it.sendall(data)
        finally:
            _hang_up(client)

    def _carry(self, call, server, back):
        weather, random, now = self._weather, self._random, time.monotonic()
        if self._follow_the_script(b"".join(call), server, back):
            return
        mishap = "request lost" if now < self._dark_until else self._draw(b"".join(call))
        ends = [n for n, it in enumerate(call, 1) if it[:1] == b"E"]
        cut = random.choice(ends[-3:]) if mishap in ("stall", "freeze within") and ends else 0
        if mishap in ("request lost", "answer lost", "late", "blackout"):
            client = back.pop()
            if mishap == "answer lost":
                server.sendall(b"".join(call))
                time.sleep(random.uniform(0, 0.02))
            if mishap == "blackout":
                self._dark_until = now + 1.3 * weather.lease
            _hang_up(client)
            if mishap in ("request lost", "answer lost"):
                return
        server.sendall(b"".join(call[:cut]))
        if mishap in ("freeze", "freeze within"):
            self._frozen_until = now + random.uniform(1.1, 1.6) * weather.lease
        elif mishap == "blackout":
            time.sleep(random.uniform(0, 2) * weather.lease)
        elif mishap:
            time.sleep(random.choice([0.02, 0.1, 0.4]) * random.random())
        time.sleep(max(self._frozen_until - time.monotonic(), random.random() * weather.jitter))
        server.sendall(b"".join(call[cut:]))

    def _follow_the_script(self, call, server, back):
        """True if that has carried the call."""
        if self._before and self._before[0] in call:
            (_, action), self._before = self._before, None
            action()
            self.played["before"] += 1
        if self._held and self._held[0] in call:
            self._release()
            self.played["held"] += 1
        if self._to_hold and self._to_hold[0] in call:
            self._held = self._to_hold[1], (go := threading.Event()), threading.current_thread()
            self._to_hold = None
            _hang_up(back.pop())
            go.wait()
            server.sendall(call)
            return True
        return False

    def _release(self):
        if self._held:
            (_, go, thread), self._held = self._held, None
            go.set()
            thread.join()

    def _draw(self, call):
        weather = self._weather
        rate = weather.rate * (_RISKIER if any(it in call for it in _RISKY) else 1)
        if not weather.mishaps or weather.aim not in call or self._random.random() >= rate:
            return None
        [mishap] = self._random.choices(weather.mishaps, [MISHAPS[it] for it in weather.mishaps])
        if mishap in _LONG and sum(self.played[it] for it in _LONG) >= _MOST_LONG:
            return None
        self.played[mishap] += 1
        return mishap


def _take(stream, size):
    if len(data := stream.read(size)) < size:
        raise EOFError
    return data


def _message(stream):
    head = _take(stream, 5)
    return head + _take(stream, int.from_bytes(head[1:]) - 4)


def _hang_up(it, how=socket.SHUT_RDWR):
    with contextlib.suppress(OSError):
        it.shutdown(how)
