"""The requests of `durafold run`. Neither has the command, which may hold a secret."""

from typing import Annotated

from msgspec import Meta, Struct

_Pid = Annotated[int, Meta(gt=1, lt=1 << 31)]


class RunRequest(Struct, tag_field="command", tag="run", forbid_unknown_fields=True):
    name: str
    realm: str
    """The boot and the pid namespace of the two pids."""
    pid: _Pid
    """Of the process that is about to execute the command."""
    keeper: _Pid
    """Once this process is gone, the command and its descendants are ended."""


class EndRequest(Struct, tag_field="command", tag="run.end", forbid_unknown_fields=True):
    scope: str
    lease: str
    status: int


Request = RunRequest | EndRequest
