import socket

import pytest

from durafold.os import json_lines
from durafold.os.json_lines import LineReader, LineTooLong


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_lines_are_the_same_however_the_bytes_are_cut(size):
    data, reader, lines = b"one\n\nthree\nfo", LineReader(5), []
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
        lines += iter(reader.next_line, None)
    assert (lines, reader.unread) == ([b"one\n", b"\n", b"three\n"], b"fo")


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_line_past_the_limit_is_refused_after_those_before_it(ending):
    reader = LineReader(5)
    reader.feed(b"12345\n123456" + ending)
    assert reader.next_line() == b"12345\n"
    with pytest.raises(LineTooLong):
        reader.next_line()


def test_a_read_that_times_out_keeps_what_came_and_the_streams_end_gives_it():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reader = LineReader()
        theirs.sendall(b"a\nb")
        assert reader.read(ours, None) == b"a\n"
        with pytest.raises(TimeoutError):
            reader.read(ours, 0.01)
        theirs.close()
        assert [reader.read(ours, None), reader.read(ours, None)] == [b"b", b""]


@pytest.mark.parametrize(
    "line", [b"", b"[]\n", b'{"a": 1', b'{"a": "\xff"}', b"[" * 100_000], ids=len
)
def test_only_an_object_is_a_message(line):
    assert json_lines.decode(line) is None


def test_a_path_that_is_not_utf_8_survives():
    assert json_lines.decode(json_lines.encode({"path": "\udcff\n"})) == {"path": "\udcff\n"}
