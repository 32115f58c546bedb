"""Properties of the parsers, with llhttp as a second opinion on where a message ends."""

import itertools
import os

import httptools
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durafold.supervisor.proxy.program import bodies, heads
from durafold.supervisor.proxy.program.heads import END, Malformed

EXAMPLES = int(os.environ.get("FRAMING_EXAMPLES", 60))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=EXAMPLES)

NEXT = b"GET /next HTTP/1.1\r\nHost: a\r\n\r\n"
TRICKY = [
    b"\r",
    b"\n",
    b"\r\n",
    END,
    b"0",
    b"0\r\n\r\n",
    b" ",
    b"\t",
    b":",
    b";",
    b",",
    b"\0",
    b"x",
]
FRAMING = [b"Content-Length: 5\r\n", b"Transfer-Encoding: chunked\r\n", b"Connection: close\r\n"]

contents = st.lists(st.sampled_from([*TRICKY, NEXT]) | st.binary(max_size=9), max_size=6).map(
    b"".join
)
cuts = st.lists(st.integers(0, 400), max_size=12)


@st.composite
def chunked_bodies(draw):
    """As sent, and as meant."""
    chunks = draw(st.lists(contents.filter(bool), max_size=4))
    size = draw(st.sampled_from([b"%x", b"%X", b"00%x", b"%x;name", b'%x;name="a;b"']))
    trailer = draw(st.sampled_from([b"", b"Sum: 1\r\n", b"A: b\r\nC: d\r\n"]))
    sent = b"".join(size % len(it) + b"\r\n" + it + b"\r\n" for it in chunks)
    return sent + b"0\r\n" + trailer + b"\r\n", b"".join(chunks)


@st.composite
def requests(draw):
    head = b"POST / HTTP/1.1\r\nHost: a\r\n" + draw(st.sampled_from([b"", b"A: b\r\n", b"A:\r\n"]))
    case = draw(st.sampled_from([bytes, bytes.lower, bytes.upper]))
    if draw(st.booleans()):
        sent, meant = draw(chunked_bodies())
        return head + case(b"Transfer-Encoding: chunked ") + END + sent, meant
    meant = draw(contents)
    return head + case(b"Content-Length:\t%d" % len(meant)) + END + meant, meant


def pieces(data, places):
    places = sorted({0, len(data), *(it % (len(data) or 1) for it in places)})
    return [data[start:end] for start, end in itertools.pairwise(places)]


def feed(body, data, places):
    """What is passed on, and what is left over: None if the body has not ended."""
    passed, rest = b"", None
    for piece in pieces(data, places):
        if rest is None:
            more, rest = body.feed(piece)
            passed += more
        else:
            rest += piece
    return passed, rest


def forward(data, places=()):
    head, _, data = data.partition(END)
    request = heads.read_request(head)
    head = b"%b HTTP/1.1\r\nHost: %b%b\r\n\r\n" % (request.line, request.host, request.fields)
    body, rest = (
        feed(bodies.of_request(request.length), data, places) if request.length else (b"", data)
    )
    return head + body, rest


class Witness:
    """The bodies of the whole messages that llhttp finds."""

    def __init__(self, data, parser=httptools.HttpRequestParser):
        self.bodies, self.open = [], False
        parser(self).feed_data(data)

    def on_message_begin(self):
        self.open, self._body = True, b""

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        self.open = False
        self.bodies.append(self._body)


@seeded
@given(requests(), cuts)
def test_a_request_ends_at_the_same_byte_however_it_is_cut(request, places):
    sent, meant = request
    for each in (places, range(len(sent) + 9)):
        passed, rest = forward(sent + NEXT, each)
        assert rest == NEXT
        assert Witness(passed + NEXT).bodies == [meant, b""]


@seeded
@given(chunked_bodies(), cuts, st.data())
def test_a_body_that_breaks_off_is_never_passed_on_as_whole(body, places, data):
    sent = body[0][: data.draw(st.integers(1, len(body[0]) - 1))]
    passed, rest = forward(b"POST / HTTP/1.1\r\nHost: a\r\n" + FRAMING[1] + b"\r\n" + sent, places)
    assert (rest, Witness(passed).bodies) == (None, [])


edits = st.tuples(st.integers(0, 400), st.integers(0, 2), st.sampled_from([b"", *TRICKY, *FRAMING]))


@settings(seeded, max_examples=4 * EXAMPLES)
@given(requests(), st.lists(edits, min_size=1, max_size=2), cuts)
def test_a_damaged_request_is_refused_or_reaches_the_backend_as_exactly_one(
    request, damage, places
):
    sent = request[0]
    for place, removed, added in damage:
        place = 16 + place % (len(sent) - 15)  # llhttp knows fewer methods and targets.
        sent = sent[:place] + added + sent[place + removed :]

    def outcome(places):
        try:
            passed, rest = forward(sent + NEXT, places)
        except Malformed:
            return "refused"
        witness = Witness(passed)
        assert (len(witness.bodies), witness.open) == ((0, True) if rest is None else (1, False))
        return witness.bodies, rest

    assert outcome(places) == outcome(())


@seeded
@given(chunked_bodies(), cuts, st.sampled_from(["sized", "chunked", "closed"]), st.booleans())
def test_a_response_means_the_same_once_it_is_framed_anew(body, places, kind, in_chunks):
    chunks, meant = body
    field, sent = {
        "sized": (b"Content-Length: %d\r\n" % len(meant), meant + b"more"),
        "chunked": (FRAMING[1], chunks + b"more"),
        "closed": (b"", meant),
    }[kind]
    response = heads.read_response((b"HTTP/1.1 200 OK\r\n" + field).rstrip(), b"GET")
    download = bodies.of_response(response.length, in_chunks)
    passed, rest = feed(download, sent, places)
    assert rest == (None if kind == "closed" else b"more")
    if in_chunks and kind != "sized":
        whole = response.head + b"\r\n" + FRAMING[1] + b"\r\n" + passed
        whole += download.ending if kind == "closed" else b""
        assert Witness(whole, httptools.HttpResponseParser).bodies == [meant]
    else:
        assert passed == meant


@pytest.mark.parametrize(
    "fields",
    [
        b"Content-Length: 1\r\nContent-Length: 1",
        b"Content-Length: 1, 1",
        b"Content-Length: +1",
        b"Content-Length: 0x1",
        b"Content-Length: 1_0",
        b"Content-Length:",
        b"Content-Length: " + b"9" * 19,
        b"Content-Length : 1",
        b"Content-Length: 0\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: gzip, chunked",
        b"Transfer-Encoding: identity",
        b"Transfer-Encoding:",
        b"Transfer-Encoding:\x0bchunked",
        b"Transfer-Encoding:\r\n chunked",
        b"A: b\nTransfer-Encoding: chunked",
        b"A: b\rTransfer-Encoding: chunked",
        b"A: \0",
        b": b",
    ],
)
def test_ambiguous_framing_is_refused_in_both_directions(fields):
    with pytest.raises(Malformed):
        heads.read_request(b"POST / HTTP/1.1\r\nHost: a\r\n" + fields)
    with pytest.raises(Malformed):
        heads.read_response(b"HTTP/1.1 200 OK\r\n" + fields, b"GET")


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET / HTTP/1.1", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nHost: b", 400),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked", 400),
        (b"GET  / HTTP/1.1\r\nHost: a", 400),
        (b"GET ftp://a/ HTTP/1.1\r\nHost: a", 400),
        (
            b"GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
            + FRAMING[0][:-2],
            400,
        ),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked, gzip", 400),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked, chunked", 400),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding:", 400),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked", 501),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: br", 501),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a", 501),
        (b"PRI * HTTP/2.0", 505),
    ],
)
def test_other_bad_heads_get_the_status_that_says_why(head, status):
    with pytest.raises(Malformed) as raised:
        heads.read_request(head)
    assert raised.value.status == status


def test_connection_cannot_take_the_framing_or_the_host_away():
    sent = b"POST / HTTP/1.1\r\nHost: a\r\nConnection: content-length, host\r\nContent-Length: 1"
    assert (
        forward(sent + END + b"x")[0] == b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx"
    )


@pytest.mark.parametrize("start", [b"1;", b"0\r\nA: "])
def test_an_endless_chunk_extension_or_trailer_is_refused(start):
    with pytest.raises(Malformed, match="is over 16384 bytes"):
        feed(bodies.of_request(heads.CHUNKED), start + b"x" * 20_000, range(0, 20_000, 1000))
