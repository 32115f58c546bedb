"""What `why` finds out, and its text. `--json` prints these structs."""

import shlex
from collections.abc import Iterator

from msgspec import Struct

from durafold.supervisor.output.streams import Source
from durafold.words.amounts import counted, span
from durafold.words.base import Run, Wait
from durafold_projections.logs import text as logs
from durafold_projections.rollout.report import Strand, Waiting
from durafold_projections.terminal import local_time, painter, plain
from durafold_projections.why.causes import effect_key

_LONGEST_LINE = 500


class Link(Struct, frozen=True):
    """Another instance's effect, through which a request came."""

    machine: str
    key: str
    effect: str
    text: str


class Request(Struct, frozen=True):
    seq: int
    at: float
    command: str
    cause: str
    through: tuple[Link, ...]
    """From the request's side to this instance's."""


class Line(Struct, frozen=True):
    seq: int | None
    """None, like `at`, for the line that stands in for events that are left out."""
    at: float | None
    types: tuple[str, ...]
    text: str
    failure: bool = False


class Explanation(Struct):
    machine: str
    key: str
    release: str | None
    seq: int
    """The event after which all this holds."""
    state: str | None
    """None if the machine's code was not given."""
    summary: str
    asked: Request | None
    chain: list[Line]
    awaiting: list[Wait]
    run: Run | None = None
    notes: list[str] = []
    related: "list[Explanation]" = []
    """What holds it up."""
    stranded: Strand | None = None
    waiting: list[Waiting] = []
    """For another revision. Only of the present."""
    erased: bool = False


class Text:
    """`now` is None where the past is explained."""

    def __init__(self, colour: bool, now: float | None) -> None:
        self._paint, self._now = painter(colour), now
        self._day = ""

    def lines(self, it: Explanation) -> Iterator[str]:
        self._day = ""
        yield from (self._paint(line, "cyan") for line in _summaries(it))
        sections = {
            "Who asked": it.asked and self._asked(it.asked),
            "What happened": self._chain(it),
            **(self._run(it.run, it) if it.run else {}),
            "Waiting for": (line for wait in it.awaiting for line in self._wait(wait)),
        }
        for heading, lines in sections.items():
            if body := [f"  {line}" for line in lines or ()]:
                yield from ("", self._paint(plain(heading), "blue"), *body)
        if it.notes:
            yield from ("", *(self._paint(plain(note), "yellow") for note in it.notes))
        for other in it.related:
            yield from ("", self._paint("-" * 72, "dim"), *self.lines(other))

    def _time(self, at: float, precise: bool = False) -> str:
        """The day is given where it changes."""
        try:
            day, time = local_time(at).split(" ")
        except (OverflowError, OSError, ValueError):
            return f"{at:g} seconds after 1970"
        is_new, self._day = day != self._day, day
        return (f"{day} " if is_new else "") + (time if precise else time[:8])

    def _asked(self, asked: Request) -> Iterator[str]:
        who = asked.cause or f"somebody who gave no cause, with {asked.command}"
        if effect_key(asked.cause):
            who = "an effect that is too far back, or whose instance was erased"
        yield f"{plain(who)}, at {self._time(asked.at)} (event {asked.seq})"
        for link in asked.through:
            yield _cut(plain(f"through {link.text}"))

    def _chain(self, it: Explanation) -> Iterator[str]:
        width = max((len(str(line.seq)) for line in it.chain if line.seq), default=0)
        for line in it.chain:
            text = _cut(plain(line.text))
            if line.at is None:
                yield self._paint(f"{'':{width}}  {'...':12}  {text}", "dim")
            else:
                when = self._paint(f"{line.seq:{width}}  {self._time(line.at, True)}", "dim")
                yield f"{when}  {self._paint(text, 'red') if line.failure else text}"

    def _run(self, run: Run, it: Explanation) -> dict[str, Iterator[str]]:
        def facts() -> Iterator[str]:
            if run.command:
                yield _cut(plain(f"{shlex.join(run.command)}   (in {run.cwd})"))
            if run.exit:
                yield f"it {plain(run.exit.text)}, at {self._time(run.exit.at)}"
            if run.probe:
                yield f"its last probe: {_cut(plain(run.probe))}"

        whose = f"generation {run.generation}" + (f" of {run.process}" * (run.process != it.key))
        output = (
            f"{self._paint(line.stream, 'red' if line.stream == 'stderr' else 'dim')} | "
            f"{_cut(_as_logs_shows(line.text))}"
            for line in run.output
        )
        return {f"What ran ({whose})": facts(), f"Last output ({whose})": output}

    def _wait(self, wait: Wait) -> Iterator[str]:
        due = (
            ""
            if wait.next_at is None
            else f"at {self._time(wait.next_at)}{self._eta(wait.next_at)}"
        )
        if not (wait.failures or wait.parked):
            yield _cut(plain(wait.text)) + (f", {due}" if due else "")
            return
        yield _cut(plain(wait.text))
        failure = f"{counted(wait.failures, 'attempt')} failed, the last with: {wait.error}"
        yield "  " + self._paint(_cut(plain(failure if wait.failures else str(wait.error))), "red")
        if wait.parked:
            yield "  it is parked, and is next tried after `durafold retry`"
        else:
            yield f"  it is next tried {due or 'at once'}"

    def _eta(self, at: float) -> str:
        return f" (in {span(at - self._now)})" if self._now and 0 < at - self._now < 1e10 else ""


def _summaries(it: Explanation) -> Iterator[str]:
    """Its own, and below it those of what holds it up."""
    yield _cut(plain(it.summary.rstrip(".") + "."))
    yield from (f"  {line}" for other in it.related for line in _summaries(other))


def _as_logs_shows(text: str) -> str:
    line = logs.Line(Source("", 0, ""), 0.0, 0, text.encode())
    return logs.Text(None, colour=False, timestamps=False)(line).removesuffix("\n")


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."
