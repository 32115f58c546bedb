"""Whose captured output a name stands for, and one replica's bytes as they were written."""

import heapq
import itertools
from collections.abc import Iterable, Iterator

from durafold import UsageError
from durafold.supervisor.output import streams as output
from durafold.supervisor.process.rules import family

Raw = output.Chunk | output.Gap


def covers(name: str | None, key: str) -> bool:
    """A name covers its replicas and releases. Replica 0 may have the bare name."""
    forms = (key, family.plain(key))
    return any(name in (None, it, it.partition("#")[0], f"{it}#0") for it in forms)


class RawReader:
    """One replica's bytes, a generation at a time, in whichever releases it has run."""

    def __init__(self, data_dir: str, name: str, keys: list[str], stream: str) -> None:
        replicas = sorted({family.plain(key) for key in keys})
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
            if covers(self._name, key) and family.plain(key).removesuffix("#0") == self._replica
        ]
        for key in set(keys) - self._readers.keys():
            timed = len(keys) > 1 or family.release_of(key) is not None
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
