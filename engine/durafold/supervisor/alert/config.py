"""`[alert.NAME]`. No message quotes an address, a header or a command."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from durafold import replace
from durafold.supervisor.alert.vocabulary import KINDS
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.plan import NAME_PATTERN, Receiver
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers
from durafold.supervisor.process import environment, environment_config, launch
from durafold.supervisor.process.environment_config import Environments
from durafold.supervisor.process.specs import Spec

MOST_ALERTS = 16
_MOST_HEADERS = 32
_LONGEST_VALUE = 8000
_LONGEST_TIMEOUT = 600
_REFERENCE = re.compile(r"\$\{(\w+)\}", re.ASCII)
_HEADER_NAME = re.compile(r"[\w-]{1,128}", re.ASCII)
_FRAMING = ("connection", "content-length", "transfer-encoding")
_URL_ADVICE = 'give an address in ASCII without spaces, such as "https://example.com/hook"'


def _is_url(text: str) -> bool:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        is_one_word = len(text) <= _LONGEST_VALUE and re.fullmatch("[!-~]+", text)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        return bool(is_one_word and is_http)
    return False


def _is_one_line(text: str) -> bool:
    return len(text) <= _LONGEST_VALUE and text.isascii() and text.isprintable()


def _require_sound_references(text: str) -> None:
    if re.search(r"\$\{|(^|[\s/=:])\$[A-Z_][A-Z0-9_]*\b", _REFERENCE.sub("x", text)):
        raise Mistake("write a variable as ${NAME}, with the braces and nothing else in them")


def _webhook(value: object) -> str:
    if not isinstance(value, str):
        raise Mistake(_URL_ADVICE)
    _require_sound_references(value)
    if not (_is_url(value) or (_REFERENCE.search(value) and _is_one_line(value))):
        raise Mistake(f'{_URL_ADVICE}, or a variable, such as "${{SLACK_URL}}"')
    return value


def _headers(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or len(value) > _MOST_HEADERS:
        raise Mistake(
            f'give a table of at most {_MOST_HEADERS}: {{ Authorization = "Bearer ${{TOKEN}}" }}'
        )
    for name, text in value.items():
        if not _HEADER_NAME.fullmatch(name):
            raise Mistake("use letters, digits and '-' in the name of a header")
        if name.lower() in _FRAMING:
            raise Mistake(f"remove {name}, which durafold sets")
        if not (isinstance(text, str) and _is_one_line(text)):
            raise Mistake(f"give {name} one line of ASCII text, in quotes")
        _require_sound_references(text)
    return dict(value)


def _on(value: object) -> tuple[str, ...]:
    chosen = [values.one_of(*KINDS)(it) for it in (value if isinstance(value, list) else [value])]
    if not chosen:
        raise Mistake("name at least one kind of trouble, or leave `on` out for all of them")
    return tuple(kind for kind in KINDS if kind in chosen)


def _timeout(value: object) -> float:
    if (seconds := values.delay(value)) > _LONGEST_TIMEOUT:
        raise Mistake(f'give at most "{_LONGEST_TIMEOUT // 60}m"')
    return seconds


_READERS: Readers = {
    "webhook": _webhook,
    "headers": _headers,
    "command": values.command,
    "on": _on,
    "timeout": _timeout,
    "output": values.flag,
    **{name: environment_config.KEYS[name] for name in ("env", "env_file")},
}


def read(
    checker: Checker, tables: Mapping[str, Any], environments: Environments
) -> dict[str, Receiver]:
    if not all(isinstance(it, dict) for it in tables.values()) or "headers" in tables:
        checker.note(("alert",), "give each alert a table with a name, such as [alert.ops]")
        return {}
    if len(tables) > MOST_ALERTS:
        checker.note(("alert",), f"keep to at most {MOST_ALERTS} alerts")
        return {}
    return {name: _read(checker, name, it, environments) for name, it in tables.items()}


def _read(
    checker: Checker, name: str, written: dict[str, Any], environments: Environments
) -> Receiver:
    key: Key = ("alert", name)
    if not re.match(NAME_PATTERN, name):
        checker.note(key, "use 1 to 64 ASCII letters, digits or _.- in the name of an alert")
    own = checker.read(key, written, _READERS)
    if ("webhook" in written) == ("command" in written):
        checker.note(key, "give it either a `webhook` or a `command`; for both, make two alerts")
    if "headers" in written and "webhook" not in written:
        checker.note((*key, "headers"), "only a `webhook` is sent headers")
    argv = own.get("command", [])
    if argv[:2] != launch.SHELL and any("${DURAFOLD_ALERT_" in word for word in argv):
        checker.note(
            (*key, "command"),
            'an alert is never put into arguments: write the command as one string, with "$NAME"',
        )
    spec = environments.complete(key, own, Spec(argv, config_file.resolve_path(checker.file, ".")))
    if "webhook" in own:  # It is no child, and may well use what is withheld from those.
        spec = replace(spec, shared_withhold=())
    return Receiver(
        own.get("on", KINDS),
        spec,
        own.get("webhook"),
        own.get("headers", {}),
        own.get("timeout", 10.0 if "webhook" in own else 30.0),
        own.get("output", True),
    )


def filled_in(receiver: Receiver, variables: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """A webhook's address and headers. The text of a `Mistake` is fit for the log."""

    def value_of(reference: re.Match[str]) -> str:
        if not (value := variables.get(reference[1], "").strip()):
            raise Mistake(f"the variable {reference[1]} is not set")
        return value

    url = _REFERENCE.sub(value_of, receiver.webhook or "")
    headers = {name: _REFERENCE.sub(value_of, it).strip() for name, it in receiver.headers.items()}
    if not _is_url(url):
        raise Mistake("with its variables, the webhook is no http or https address in plain ASCII")
    if bad := next((name for name, text in headers.items() if not _is_one_line(text)), None):
        raise Mistake(f"with its variables, the header {bad} is not one line of ASCII text")
    return url, headers


def warnings(receivers: Mapping[str, Receiver]) -> Iterator[str]:
    """This shell may lack a variable that the supervisor has, so these are no mistakes."""
    for name, receiver in receivers.items():
        try:
            built = environment.build(
                os.environ, *launch.tables(receiver.spec), environment.Owned()
            )
            if receiver.webhook:
                filled_in(receiver, built.variables)
        except (Mistake, environment.EnvFileError) as problem:
            yield f"alert {name}: {problem}. `durafold alert {name}` shows whether it can be sent"
