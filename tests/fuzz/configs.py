"""durafold.toml, Procfiles and env files. Nothing that they name is run, or reached."""

import codecs
import json
import os
import re
import tomllib
from pathlib import Path

import msgspec

from durafold import UsageError
from durafold.supervisor.config import loading
from durafold.supervisor.config.file import find_data_dir
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.process import environment
from tests.fuzz.target import require_cause, target

EVERY_KEY = b"""\
data_dir = "data"
history_limit = "64MiB"
region = "eu"
control.path = "c.sock"
control.mode = "660"
control.owner = "root"
control.group = 0
control.replace_timeout = "5s"
releases.keep = 2
releases.keep_for = "1d"
jobs.root = "work"
jobs.server_roots.games = "games"
jobs.capabilities = ["files.read"]
output.url = "http://logs.test/a"
output.token = "t"
output.limit = "2MiB"
output.timeout = 1
[proxy]
listen = "127.0.0.1:0"
drain_timeout = "1m30s"
stall_timeout = "unlimited"
max_header_size = "8KiB"
max_connections = 10
trusted = ["10.0.0.0/8"]
purge = true
[tier.large]
memory = "1GiB"
swap = 0
cpu = 1.5
cpu_weight = 100
pids = 10
[process.db]
command = ["db", "${PORT}"]
port = "6400-6499"
replicas = 2
restart = "on-failure"
user = "app:staff"
tier = "large"
memory = "1GB"
live.tcp = true
live.failures = 2
backoff.delay = "1s"
backoff.factor = 2
backoff.max_delay = "5s"
output.stdout_key = "db.out"
[process.web]
policy = "proxied"
command = "web"
after = ["db"]
cwd = "app"
env.A = "b"
env_file = ".env"
ready.http = "/"
ready.timeout = "30s"
stop.signal = "INT"
stop.drain = "drain"
[instance."a.test"]
command = "app"
idle_timeout = "5m"
replica = "s3://bucket/prefix"
staging = "keep"
ready.interval = "1s"
containment = "strict"
"""
ODD_VALUES = [
    *b'0 -1 1 65536 1.5 nan inf -inf 1e308 true "" [] {} [[]] [1] [""] [{}] {a=1} {a={}}'.split(),
    *b'1979-05-27 07:32:00 "." ".." "/" "~" "~a" "a=b" "unlimited" "auto" "unix:" "s3://"'.split(),
    *(rb'"\u0000"', rb'"~\u0000"', rb'"\u001b[2J"', rb'"\u009b"', rb'"\n"', b'"http://["'),
    *(b"9" * 19, b"9" * 400, b"-" + b"9" * 400, b"0x" + b"f" * 3700, b'"%b"' % (b"9" * 4400)),
    *(it.encode() for it in ('"²"', '"٣s"', '" "', '"é"', '"\u202e"')),
]
ODD_KEYS = [b'""', b"a", rb'"\u001b"', rb'"\u0000"', rb'"a\n"', '"é"'.encode(), b'"a b"', b"a.b"]
TEXT_WORDS = [
    *(b"\n", b"\r", b"\r\n", b"\\\n", b" ", b"\t", b"\0", b"\xff", b"\x1a", b"\x1b", b"\xc2\xa0"),
    *(codecs.BOM_UTF8, codecs.BOM_UTF16_LE, *b"# : = \" ' \\ $ ${ } :- . [ ] export".split()),
]


def loaded(name, data):
    """The config, or None if it is refused, as it must be, with the file's name and a cause."""
    Path(name).write_bytes(data)
    try:
        return loading.load(name)
    except UsageError as error:
        require_cause(error)
        assert name in str(error)
        return None


def _env_files(table):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _env_files(value)
        elif key == "env_file" and isinstance(value, str):
            yield value


def check_toml(data):
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        document = None
    if any(re.search(r"^[/~]|\.\.", it) for it in _env_files(document or {})):
        return  # It would read a file that is not ours.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return  # It might, too.
    config = loaded("durafold.toml", data)
    try:
        data_dir = find_data_dir(None)
    except UsageError:
        data_dir = None
    if config is not None:
        assert document is not None and data_dir == config.data_dir
        sent = json.dumps(msgspec.to_builtins(config.plan), allow_nan=False)
        assert msgspec.convert(json.loads(sent), Plan) == config.plan, "the owner reads another"
        assert all(it.isprintable() for it in config.warnings)
        as_on_windows = re.sub("\r?\n", "\r\n", data.decode("utf-8-sig")).encode("utf-16")
        assert loaded("durafold.toml", as_on_windows) == config


@target([EVERY_KEY, b'[process.a]\ncommand = """\nx"""\n'], [*TEXT_WORDS, *ODD_VALUES])
def config_text():
    """It is refused with a cause, or reaches the owner unchanged, however it was saved."""
    yield check_toml


@target([bytes([n, n, 0]) for n in range(0, 64, 8)])
def config_values():
    """The same, of a sound config in which a few values or keys are swapped for odd ones."""

    def check(data):
        lines = EVERY_KEY.splitlines()
        for place, choice, kind in zip(data[0:9:3], data[1:9:3], data[2:9:3], strict=False):
            key, is_entry, value = lines[place := place % len(lines)].partition(b" = ")
            if is_entry and kind % 4 < 3:
                value = ODD_VALUES[choice % len(ODD_VALUES)]
                value = b"[%b]" % value if kind % 4 == 2 else value
            else:
                odd = ODD_KEYS[choice % len(ODD_KEYS)]
                key = re.sub(rb"\w+(?=\]?$)", odd.replace(b"\\", b"\\\\"), key)
            lines[place] = key + is_entry + value
        check_toml(b"\n".join(lines))

    yield check


@target([b"# a\nweb: app --port $PORT \\\n  -v\nrelease:migrate\r\n\nw-1.a : x # y: z"], TEXT_WORDS)
def procfile():
    """What it runs is in the file, and means the same when written out as a durafold.toml."""

    def commands(config):
        return {name: it.spec.argv for name, it in config.plan.services.items()}

    def check(data):
        if (config := loaded("Procfile", data)) is None:
            return
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text, toml = data.decode("utf-16" if wide else "utf-8"), ""
        for name, (*shell, command) in commands(config).items():
            assert shell == ["/bin/sh", "-c"] and command == command.strip()
            assert not re.search("[\0\r\n]", command)
            assert "\\" in text or re.search(rf"{re.escape(name)}\s*:\s*{re.escape(command)}", text)
            escaped = "".join(f"\\U{ord(it):08x}" for it in command)
            toml += f'process."{name}".command = "{escaped}"\n'
        assert commands(loaded("durafold.toml", toml.encode())) == commands(config)
        assert loaded("Procfile", re.sub("\r\r\n|\r\n?|\n", "\r\n", text).encode()) == config

    yield check


@target(
    [b"A=1\nexport B=\"${A}\\n${C:-d}\" # e\nC='${A}\nf'\r\n\nD\nE = x y\n", b"A=\0"], TEXT_WORDS
)
def env_file():
    """It is refused by line, or gives variables that a program can take and that can be written."""

    def check(data):
        Path(".env").write_bytes(data)
        try:
            found = environment.read_file(".env")
        except environment.EnvFileError as error:
            require_cause(error)
            assert re.match(r"line \d+", error.problem)
            return
        for name, value in found.items():
            assert name and "=" not in name and b"\0" not in os.fsencode(name + value)
        plain = {name: it for name, it in found.items() if not re.search("['\\\\\r]", it)}
        text = "".join(f"export {name}='{value}'\n" for name, value in plain.items())
        Path(".env").write_bytes(text.encode())
        assert environment.read_file(".env") == plain

    yield check
