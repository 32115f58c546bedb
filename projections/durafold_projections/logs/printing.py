"""Prints and follows captured output, for `logs` and for a plain `up`: as lines, or one replica's
bytes as they were written.
"""

import heapq
import itertools
import select
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from durafold import UsageError
from durafold.supervisor import layout
from durafold.supervisor.output import streams as output
from durafold.supervisor.process.rules import family
from durafold.supervisor.proxy.model import PREFIX as PROXY
from durafold_projections.logs import text as render
from durafold_projections.terminal import wants_colour

_POLL = 0.05
_UNFINISHED_LINE_WAIT = 0.25
_LINES_A_WRITE = 64

_Item = render.Line | output.Gap
Raw = output.Chunk | output.Gap


class Printer:
    """Prints the output of one process, or of all, from where it last stopped."""

    def __init__(
        self,
        data_dir: str,
        name: str | None,
        known: Sequence[str],
        streams: Sequence[str] = layout.STREAMS,
        form: Callable[[_Item], str] | None = None,
    ) -> None:
        self._data_dir = data_dir
        self._name = name
        self._streams = streams
        self._form = form or render.Text(known, wants_colour(), timestamps=False)
        self._joiner = render.Joiner()
        self._readers: dict[str, output.Reader] = {}
        self._lookout = output.Lookout(data_dir)
        self._flushed_at = time.monotonic()
        self._most: int | None = None

    def _each_reader(self) -> list[output.Reader]:
        for key in output.names(self._data_dir):
            if key not in self._readers and covers(self._name, key):
                self._readers[key] = output.Reader(self._data_dir, key, self._streams)
        return list(self._readers.values())

    def skip_to_end(self) -> None:
        self.narrow(0, None)
        self._most = None

    def narrow(self, lines: int | None, since: float | None) -> None:
        """Of what has been written so far, only the last `lines` since then will be printed."""
        self._most = lines
        for reader in self._each_reader():
            if lines is not None:
                reader.keep_last(lines)
            if since is not None:
                reader.keep_since(since)

    def print_new(self, last: bool = False) -> bool:
        """Returns whether there was anything."""
        chunks = output.merged(reader.read() for reader in self._each_reader())
        items: Iterable[_Item] = (
            item for chunk in chunks for item in self._joiner.feed(chunk, following=not last)
        )
        if last:
            items = itertools.chain(items, self._joiner.rest())
        if self._most is not None:
            items, self._most = deque(items, self._most), None
        return self._print(items)

    def _print(self, items: Iterable[_Item]) -> bool:
        texts, printed = map(self._form, items), False
        while text := "".join(itertools.islice(texts, _LINES_A_WRITE)):
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
            printed = True
        sys.stdout.buffer.flush()
        return printed

    def follow_briefly(self) -> None:
        began, printed = time.monotonic(), False
        if self._lookout.may_have_news():
            self._lookout.watch(self._each_reader)
            printed = self.print_new()
        if began - self._flushed_at >= _UNFINISHED_LINE_WAIT:
            self._flushed_at = began
            self._print(self._joiner.stale())
        if not printed or time.monotonic() - began < _POLL:
            pause()


def pause() -> None:
    """Waits on the output, so that `logs -f | head` ends without another line to print."""
    closed = select.poll()
    closed.register(sys.stdout, select.POLLERR)
    if closed.poll(1000 * _POLL):
        raise BrokenPipeError


def covers(name: str | None, key: str) -> bool:
    """A name covers its replicas and releases. Replica 0 may have the bare name."""
    forms = (key, _lasting(key))
    return any(name in (None, it, it.partition("#")[0], f"{it}#0") for it in forms)


def _lasting(key: str) -> str:
    """The part that stays the same from one release, or generation of the proxy, to the next."""
    return PROXY if key.startswith(PROXY) else family.plain(key)


class RawReader:
    """One replica's bytes, a generation at a time, in whichever releases it has run."""

    def __init__(self, data_dir: str, name: str, keys: list[str], stream: str) -> None:
        replicas = sorted({_lasting(key) for key in keys})
        if family.plain(name) in replicas:  # Replica 0, which kept its bare name when scaled.
            replicas = [family.plain(name)]
        if len({it.removesuffix("#0") for it in replicas}) > 1:
            example = next(it for it in replicas if "#" in it)
            raise UsageError(f"--raw prints one process's bytes: name a replica, such as {example}")
        self._data_dir, self._name, self._stream = data_dir, name, stream
        self._replica = replicas[0].removesuffix("#0")
        self._readers: dict[str, output.Reader] = {}

    def _each_reader(self) -> list[output.Reader]:
        keys = [
            key
            for key in output.names(self._data_dir)
            if covers(self._name, key) and _lasting(key).removesuffix("#0") == self._replica
        ]
        for key in set(keys) - self._readers.keys():
            timed = len(keys) > 1 or _lasting(key) != key
            self._readers[key] = output.Reader(self._data_dir, key, [self._stream], timed)
        return list(self._readers.values())

    def first(self, lines: int | None, since: float | None) -> Iterable[Raw]:
        for reader in (readers := self._each_reader()):
            if lines is not None:
                reader.keep_last(lines)
            if since is not None:
                reader.keep_since(since)
        several = lines is not None and len(readers) > 1
        return _last_lines(list(self.read()), lines or 0) if several else self.read()

    def read(self) -> Iterator[Raw]:
        generations = map(_generations, self._each_reader())
        for _, items in heapq.merge(*generations, key=lambda it: it[0]):
            yield from items


def _generations(reader: output.Reader) -> Iterator[tuple[float, Iterable[Raw]]]:
    """The output of each, and when it began."""
    for _, items in itertools.groupby(reader.read(), lambda item: item.source.generation):
        first = next(items)
        yield first.at, itertools.chain([first], items)  # noqa: B031 - it goes on where it was


def _last_lines(items: list[Raw], wanted: int) -> list[Raw]:
    kept: list[Raw] = []
    wanted += bool(items) and getattr(items[-1], "data", b"").endswith(b"\n")
    for item in reversed(items):
        if isinstance(item, output.Chunk):
            if len(pieces := item.data.rsplit(b"\n", wanted)) > wanted:
                kept.append(item._replace(data=b"\n".join(pieces[1:])))
                break
            wanted -= len(pieces) - 1
        kept.append(item)
    return kept[::-1]
