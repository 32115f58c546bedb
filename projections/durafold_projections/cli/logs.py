"""`durafold logs`."""

import select
import sys
import time
from collections.abc import Sequence

import click

from durafold import Refused, UsageError
from durafold.daemon.config_values import nearest
from durafold.system import layout, output
from durafold_projections.cli.options import location_options
from durafold_projections.cli.supervisor import open_client
from durafold_projections.render.output import Lines
from durafold_projections.render.text import wants_colour

_POLL = 0.05
_UNFINISHED_LINE_WAIT = 0.3


class Printer:
    """Prints the output of one process, or of all, from where it last stopped."""

    def __init__(
        self,
        data_dir: str,
        name: str | None,
        known: Sequence[str],
        streams: Sequence[str] = layout.STREAMS,
        raw: bool = False,
    ) -> None:
        self._data_dir = data_dir
        self._name = name
        self._streams = streams
        self._raw = raw
        self._lines = Lines(None if name else known, wants_colour())
        self._readers: dict[str, output.Reader] = {}
        self._flushed_at = time.monotonic()

    def _each_reader(self) -> list[output.Reader]:
        for name in [self._name] if self._name else output.names(self._data_dir):
            if name not in self._readers:
                self._readers[name] = output.Reader(self._data_dir, name, self._streams)
        return list(self._readers.values())

    def skip_to_end(self) -> None:
        for reader in self._each_reader():
            reader.skip_to_end()

    def print_new(self, last: bool = False) -> bool:
        """Returns whether there was anything."""
        printed = False
        for reader in self._each_reader():
            for chunk in reader.read():
                printed = True
                _write(chunk.data if self._raw else self._lines.feed(chunk))
            if last:
                _write(self._lines.flush())
        if time.monotonic() - self._flushed_at >= _UNFINISHED_LINE_WAIT:
            self._flushed_at = time.monotonic()
            _write(self._lines.flush(stale_only=True))
        sys.stdout.buffer.flush()
        return printed

    def follow_briefly(self) -> None:
        if not self.print_new():
            # Waits on the output, so that `logs -f | head` ends without another line to print.
            closed = select.poll()
            closed.register(sys.stdout, select.POLLERR)
            if closed.poll(1000 * max(_POLL, len(self._readers) / 1000)):
                raise BrokenPipeError


def _write(data: str | bytes) -> None:
    if isinstance(data, str):
        data = data.encode(sys.stdout.encoding, "backslashreplace")
    sys.stdout.buffer.write(data)


@click.command()
@click.argument("name", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing what is written.")
@click.option("--raw", is_flag=True, help="The bytes as written: of stdout, or of --stream.")
@click.option("--stream", type=click.Choice(layout.STREAMS), help="Only this stream.")
@location_options
def logs(
    name: str | None,
    follow: bool,
    raw: bool,
    stream: str | None,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Print the output of a process, or of all."""
    if raw and name is None:
        raise UsageError("--raw prints one process's bytes: give its NAME")
    client = open_client(config_file, data_dir)
    known = output.names(client.data_dir)
    if name is not None and name not in known:
        known += (row["name"] for row in client.status()["processes"])
        if name not in known:
            advice = f". Did you mean {near!r}?" if (near := nearest(name, known)) else ""
            raise Refused("unknown_process", f"no process named {name!r} has run here{advice}")
    streams = [stream or "stdout"] if stream or raw else layout.STREAMS
    printer = Printer(client.data_dir, name, known, streams, raw)
    printer.print_new(last=not follow)
    while follow:
        printer.follow_briefly()
