import contextlib
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold.supervisor.proxy.program.access_log import LONGEST_FIELD, MOST_BUFFERED
from tests.supervisor.proxy.program.rig import CHUNKED, Rig, request

LINE = re.compile(
    rb"(\S+) - - \[\d\d/[A-Z][a-z]{2}/\d{4}(?::\d\d){3} [+-]\d{4}\] ([ -~]+) \d+\.\d{3}\n"
)


def start(rig, access_log=True, **settings):
    rig.proxy, rig.app = rig.start(access_log=access_log, **settings), rig.backend()
    rig.proxy.route(rig.app)
    return rig


def logged(rig):
    """The client's address, and all between the time and the duration."""
    line = rig.proxy.process.stdout.readline()
    found = LINE.fullmatch(line)
    assert found, line
    return found[1].decode(), found[2].decode()


def served(rig, **fields):
    rig.client().send(request(**fields))
    rig.app.accept().serve(
        b"HTTP/1.1 201 Created\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok"
    )
    return logged(rig)


@pytest.fixture(scope="module")
def logging(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(tmp_path_factory.mktemp("logging")):
            rig = start(Rig(stack), trusted=("127.0.0.0/8", "10.0.0.0/8"))
        yield rig


def test_a_line_is_in_the_combined_format_followed_by_the_host(logging):
    fields = b"referer: http://b.test/from\r\nUSER-AGENT: curl/8\r\n"
    address, rest = served(logging, method="POST", path="/a", fields=fields, body=b"secret")
    assert address.startswith("127.")
    assert rest == '"POST /a HTTP/1.1" 201 2 "http://b.test/from" "curl/8" "a.test"'


def test_queries_and_passwords_are_left_out(logging):
    fields = b"Referer: https://ann:secret@b.test/x?token=secret#secret\r\nCookie: secret\r\n"
    rest = served(logging, path="/reset?token=secret", fields=fields)[1]
    assert rest == '"GET /reset HTTP/1.1" 201 2 "https://b.test/x" "-" "a.test"'
    logging.client().send(request(path="http://ann:secret@a.test/"))
    assert "secret" not in logged(logging)[1]


def test_queries_are_kept_if_asked_for(own):
    rest = served(start(own, "with-queries"), path="/?a=1", fields=b"Referer: /x?b=2\r\n")[1]
    assert rest == '"GET /?a=1 HTTP/1.1" 201 2 "/x?b=2" "-" "a.test"'


def test_a_clients_text_is_escaped_and_bounded(logging):
    fields = b'User-Agent: " \\\t\x9b\r\nReferer: %b\r\n' % (b"r" * 9000)
    assert served(logging, path='/"é', fields=fields)[1] == (
        rf'"GET /\x22\xC3\xA9 HTTP/1.1" 201 2 "{"r" * LONGEST_FIELD}" "\x22 \x5C\x09\x9B" "a.test"'
    )
    logging.client().send(b"password\x1b[2J\r\n\r\n")
    assert re.fullmatch(r'"-" 400 \d+ "-" "-" "-"', logged(logging)[1])


@pytest.mark.parametrize(
    ("claimed", "address"),
    [(b"192.0.2.9, 192.0.2.1, 10.0.0.1", "192.0.2.1"), (b'a " b, 10.0.0.1', "10.0.0.1")],
)
def test_the_address_is_that_of_the_nearest_hop_that_is_not_trusted(logging, claimed, address):
    assert served(logging, fields=b"X-Forwarded-For: %b\r\n" % claimed)[0] == address


def test_an_untrusted_client_does_not_choose_its_address(own):
    fields = b"X-Forwarded-For: 192.0.2.1\r\n"
    assert served(start(own, trusted=()), fields=fields)[0].startswith("127.")


def test_each_way_for_a_request_to_end_gives_one_line(logging):
    def ending():
        return tuple(map(int, logged(logging)[1].split()[3:5]))

    client = logging.client().send(request())
    (server := logging.app.accept()).serve(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc")
    client.head()
    server.send(b"de").close()
    assert ending() == (200, 5)

    logging.client().send(request("POST", body=b"a"))
    (server := logging.app.accept()).message()
    server.close()
    assert ending()[0] == 502

    logging.client().send(request("POST", body=b"abcd")[:-2]).close()
    assert ending() == (499, 0)

    for end in logging.websocket(logging.app):
        end.close()
    assert ending() == (101, 0)

    logging.client().send(request() + request(path="/second"))
    (server := logging.app.accept()).serve(CHUNKED + b"0\r\n\r\n")
    server.serve(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
    assert [ending(), ending()] == [(200, 5), (204, 0)]


def test_traffic_goes_on_while_nobody_reads_and_the_lines_dropped_are_counted(own):
    process, client = start(own, header_timeout=0.01).proxy.process, own.client()
    large = b"\xff" * LONGEST_FIELD
    asked = request(fields=b"User-Agent: %b\r\nReferer: %b\r\n" % (large, large))
    count, server = MOST_BUFFERED // (8 * LONGEST_FIELD) + 300, None
    for _ in range(count):
        client.send(asked)
        (server := server or own.app.accept()).serve()
        assert client.answer() == (200, b"ok")
    # It drops them at its next tick, which is also when it times this one out.
    assert own.client().send(b"GET").answer()[0] == 408
    lines = []
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: lines.extend(process.stdout))
        note = process.stderr.readline()
        process.kill()
        reading.result()
    dropped = int(re.fullmatch(rb"durafold: the access log dropped (\d+) lines\n", note)[1])
    assert dropped + len(lines) == count + 1 and all(map(LINE.fullmatch, lines))


@pytest.mark.parametrize(("access_log", "lines"), [(True, 1), (False, 0)])
def test_a_proxy_that_is_stopped_writes_what_it_has(own, access_log, lines):
    client = start(own, access_log).client().send(request())
    own.app.accept().serve()
    client.answer()
    own.proxy.process.send_signal(signal.SIGTERM)
    assert len(own.proxy.process.stdout.readlines()) == lines
