"""The state, commands, events and effects of the alert machine. model.py has the rules."""

from typing import Literal, get_args

from msgspec import Struct

from durafold import Command, Effect, Event, State

Kind = Literal["crash_loop", "task", "deploy", "parked", "replication"]
KINDS: tuple[Kind, ...] = get_args(Kind)

Status = Literal["firing", "resolved"]
"""Of a message: it is an alert, or a recovery notice."""


class Trouble(Struct, frozen=True):
    """Something that is wrong now. All of it is fit for the log."""

    name: str
    """Of a process with all its replicas, a release, a host, or whatever has a parked effect."""
    summary: str
    """A sentence without its full stop."""
    machine: str
    key: str
    """What `why` is to explain. For a release it is the id."""
    calm: float = 0.0
    """For how long it must be well again before it counts as recovered."""


class Relief(Struct, frozen=True):
    name: str
    outcome: str
    """What follows the name in a recovery notice."""


class Incident(Struct, frozen=True):
    """One trouble, from when it was seen until its recovery notice."""

    id: str
    kind: Kind
    trouble: Trouble
    since: float
    calm: float = 0.0
    """The trouble's, or longer after a relapse."""
    relapses: int = 0
    """How many incidents of this name it follows closely."""
    stage: Literal["failing", "calming", "over"] = "failing"
    until: float = 0.0
    """When the calm ends, or ended."""
    outcome: str = ""
    told: Status | None = None
    """The last message that was composed about it."""

    @property
    def name(self) -> str:
        return self.trouble.name


class Message(Struct, frozen=True):
    id: str
    kind: Kind
    status: Status
    at: float
    incidents: tuple[Incident, ...]


class Composed(Struct, frozen=True):
    kind: Kind
    status: Status
    at: float


class Crashes(Struct, frozen=True):
    """The last few of a process, which show a loop of runs that are not short."""

    kind: Kind
    name: str
    times: tuple[float, ...]


class Alert(State):
    on: tuple[Kind, ...] = ()
    """Empty if the config has no such alert."""
    round: int = 0
    """Rises with each report, so that each look is an effect of its own."""
    incidents: tuple[Incident, ...] = ()
    """One for each kind and name. One that has been resolved stays a while, to tell a relapse."""
    crashes: tuple[Crashes, ...] = ()
    outbox: tuple[Message, ...] = ()
    recent: tuple[Composed, ...] = ()
    """The messages of the last few minutes, which set the pace of the next."""


# Commands.


class Configure(Command):
    on: tuple[Kind, ...]


class Report(Command):
    """How one kind of trouble differs from what the state says."""

    kind: Kind
    seen: tuple[Trouble, ...] = ()
    eased: tuple[Relief, ...] = ()
    returned: tuple[str, ...] = ()
    """The names that were calming, and are not well."""
    crashes: tuple[Crashes, ...] = ()


class Advance(Command):
    """A calm has ended, or a message is due."""


class Flush(Command):
    """The supervisor is going down, so no message waits for more to join it."""


class NoteDelivered(Command):
    message: str


# Events.


class AlertConfigured(Event):
    on: tuple[Kind, ...]


class AlertRemoved(Event):
    pass


class CrashesCounted(Event):
    crashes: tuple[Crashes, ...]
    """One without times is forgotten."""


class TroubleSeen(Event):
    kind: Kind
    troubles: tuple[Trouble, ...]
    id: str
    """With its position, that of each new incident."""
    at: float


class TroubleEased(Event):
    kind: Kind
    reliefs: tuple[Relief, ...]
    at: float


class TroubleReturned(Event):
    kind: Kind
    names: tuple[str, ...]


class TroubleEnded(Event):
    kind: Kind
    names: tuple[str, ...]


class MessageComposed(Event):
    message: str
    kind: Kind
    status: Status
    names: tuple[str, ...]
    at: float


class MessageDelivered(Event):
    message: str


# Effects.


class AwaitChange(Effect):
    """Wait until something of that kind goes wrong, or gets well."""

    kind: Kind
    round: int


class Deliver(Effect):
    message: str
    kind: Kind
    status: Status


AlertCommand = Configure | Report | Advance | Flush | NoteDelivered
AlertEvent = (
    (AlertConfigured | AlertRemoved | CrashesCounted)
    | (TroubleSeen | TroubleEased | TroubleReturned | TroubleEnded)
    | (MessageComposed | MessageDelivered)
)
