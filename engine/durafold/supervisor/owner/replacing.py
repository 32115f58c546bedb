"""The incumbent's part in a replacement.

A candidate may be of any later version, so these requests keep their meaning for good, and fields
that an incumbent does not know are ignored.
"""

import os
from typing import Annotated, get_args

import msgspec
from msgspec import Meta, Struct

from durafold import Engine
from durafold.supervisor.control.protocol import LONGEST_REPLACE_TIMEOUT, Status
from durafold.supervisor.owner import model
from durafold.supervisor.owner.model import KEY, Authority, owner

_Text = Annotated[str, Meta(min_length=1, max_length=200)]
_Number = Annotated[int, Meta(ge=0, lt=1 << 62)]


class _Request(Struct, tag_field="command"):
    pass


class AuthorityRequest(_Request, tag="replace.authority"):
    pass


class PrepareRequest(_Request, tag="replace.prepare"):
    id: _Text
    epoch: _Number
    expected: Authority | None
    authority: Authority
    pid: Annotated[int, Meta(gt=0, lt=1 << 31)]
    start_ticks: _Number
    timeout: Annotated[float, Meta(gt=0, le=LONGEST_REPLACE_TIMEOUT)]


class CommitRequest(_Request, tag="replace.commit"):
    id: _Text


class AbortRequest(_Request, tag="replace.abort"):
    id: _Text


Request = AuthorityRequest | PrepareRequest | CommitRequest | AbortRequest
COMMANDS: tuple[str, ...] = tuple(it.__struct_config__.tag for it in get_args(Request))


async def perform(engine: Engine, request: Request, cause: str) -> Status:
    command: model.OwnerCommand
    match request:
        case AuthorityRequest():
            state = engine.state(owner, KEY)
            if state.phase != "up":
                raise model.going_down()
            if state.heir:
                raise model.fenced()
            return {"pid": os.getpid(), "authority": msgspec.to_builtins(state.authority)}
        case PrepareRequest():
            command = model.Prepare(**msgspec.structs.asdict(request))
        case CommitRequest():
            command = model.Commit(request.id)
        case AbortRequest():
            command = model.Abort(request.id, "the candidate gave up")
    return {"epoch": (await engine.send(owner, KEY, command, cause=cause)).state.epoch}
