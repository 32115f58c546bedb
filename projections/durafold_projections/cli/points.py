"""How a point in the log, and the instances to look at, are written on the command line."""

import datetime
import re
import time
from typing import Any

import click

from durafold.supervisor.config.values import SECONDS
from durafold_projections.cli.options import F
from durafold_projections.history.selecting import Point, Time

_PART = r"([0-9]{1,12}(?:\.[0-9]+)?) ?(ms|s|m|h|d) ?"
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class _PointType(click.ParamType):  # type: ignore[type-arg]
    name = "point"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Point:
        text = str(value).strip()
        if re.fullmatch(r"[0-9]{1,18}", text):
            return int(text)
        try:
            start = microseconds(text)
        except (ValueError, OverflowError, OSError):
            self.fail(
                f"{text!r} is neither a sequence number nor a time: write 1200, 14:05, "
                "2026-03-01T14:05:30Z, or 10m for ten minutes ago",
                param,
                ctx,
            )
        return Time(start, start + (999 if re.search(r"[.,][0-9]{3}(?![0-9a-z])", text) else 0))


def microseconds(text: str) -> int:
    if text == "now":
        return time.time_ns() // 1000
    if ago := re.fullmatch(rf"((?:{_PART})+)(?:ago)?", text):
        seconds = sum(float(number) * SECONDS[unit] for number, unit in re.findall(_PART, ago[1]))
        return round((time.time() - seconds) * 1e6)
    if re.fullmatch(r"@[0-9]{1,12}(\.[0-9]+)?", text):
        return round(float(text[1:]) * 1e6)
    if clock := re.match(r"([0-9]{1,2}):", text):
        text = f"{datetime.date.today()}T{clock[1]:0>2}{text[clock.end(1) :]}"
    moment = datetime.datetime.fromisoformat(text.upper()).astimezone()
    return (moment - _EPOCH) // datetime.timedelta(microseconds=1)


POINT = _PointType()


def name(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    """An option's callback, for text that is looked for in the log."""
    for text in value if isinstance(value, tuple) else [value or ""]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise click.BadParameter("it is not valid UTF-8, as all in the log is") from None
    return value


def instance_options(function: F) -> F:
    """Adds the parameters `machine` and `key`."""
    machine = click.option("--machine", metavar="NAME", callback=name, help="Only this machine.")
    key = click.option(
        "--key", metavar="KEY", callback=name, help="Only the instances of this key."
    )
    return machine(key(function))
