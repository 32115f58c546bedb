"""A relay on loopback that puts a server far away. It is a process, so that it takes no GIL."""

import contextlib
import select
import socket
import subprocess
import sys
import time
from collections import deque


@contextlib.contextmanager
def relay(port, round_trip):
    """Yields its own port."""
    argv = [sys.executable, __file__, str(port), str(round_trip / 2)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def _serve(port, delay):
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    print(listener.getsockname()[1], flush=True)
    peers, under_way = {}, deque()
    while True:
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for end in select.select([listener, *peers], [], [], wait)[0]:
            if end is listener:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                peers |= {client: server, server: client}
                for it in (client, server):
                    it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                continue
            data = b""
            with contextlib.suppress(OSError):
                data = end.recv(1 << 20)
            under_way.append(
                (time.monotonic() + delay, peers[end] if data else peers.pop(end), data)
            )
        while under_way and under_way[0][0] <= time.monotonic():
            _, end, data = under_way.popleft()
            with contextlib.suppress(OSError):
                end.sendall(data) if data else end.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))
