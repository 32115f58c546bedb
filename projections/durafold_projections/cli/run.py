"""`durafold run`."""

import contextlib
import os
import pwd
from typing import Any

import click

from durafold import Error, Refused
from durafold.os import surroundings
from durafold.os.processes import holders
from durafold.supervisor import layout
from durafold.supervisor.control.client import Client
from durafold.supervisor.one_off.program import NOT_RUN, OneOff
from durafold_projections.cli.options import location_options, resolve_data_dir
from durafold_projections.cli.screen import say
from durafold_projections.cli.supervisor import load_config, open_client, require_linux

_OF_THE_TERMINAL = ("TERM", "COLORTERM", "TERMINFO", "TERMINFO_DIRS", "COLUMNS", "LINES")
_END_PATIENCE = 2.0


class _Verb(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Without `--`, the command begins at the first word after NAME that is no option."""
        valued = {name for it in self.params if isinstance(it, click.Option) for name in it.opts}
        words, is_value = 0, False
        for index, word in enumerate(args):
            if word == "--":
                break
            words += not is_value and not word.startswith("-")
            is_value = not is_value and word in valued
            if words == 2:
                args = [*args[:index], "--", *args[index:]]
                break
        return super().parse_args(ctx, args)


@click.command(cls=_Verb)
@click.argument("name")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND [ARGUMENT]...")
@location_options
def run(name: str, command: tuple[str, ...], config_file: str | None, data_dir: str | None) -> int:
    """Run a command here, with a process's variables, user, folder, limits and release.

    The exit status is the command's, or 128 + N after signal N. It is 127 if the command was not
    found, 126 if it can't be executed, and 125 if durafold could not get that far.

    NAME is the first replica in the active release; `web#2` and `web:v41` name others. It need not
    be running, and what it comes after is not started. The command is executed directly, from the
    process's PATH. Of this shell's variables it gets only those of the terminal, such as TERM.

    When it ends, all that it started gets SIGTERM, and SIGKILL 2 s later. It runs on through a
    deploy, and when the supervisor stops. Signals are passed on, so one that is sent to the whole
    job, as by `kill %1`, arrives twice.
    """
    try:
        require_linux()
        if os.path.isdir(folder := resolve_data_dir(config_file, data_dir)):
            client = open_client(config_file, data_dir)
        else:
            client = Client(folder)
        one_off = OneOff(list(command), say)
        if answer := _ask(client, name, one_off):
            orders = answer["orders"]
        else:
            orders = _orders_while_down(client, name, config_file, data_dir)
        orders["user"] = _user_to_become(client, name, orders["user"])
    except (Error, OSError) as error:
        for line in str(error).split("\n"):
            say(line)
        return NOT_RUN
    for variable in _OF_THE_TERMINAL:
        orders["env"].pop(variable, None)
        if variable in os.environ:
            orders["env"][variable] = os.environ[variable]
    status = one_off.run(orders)
    if answer:
        with contextlib.suppress(Error, OSError):  # Or the owner sees that the keeper is gone.
            lease = {"scope": answer["scope"], "lease": answer["lease"]}
            client.ask_once("run.end", _END_PATIENCE, **lease, status=status)
    one_off.dismiss_keeper()
    one_off.share_an_interrupt()
    return status


def _ask(client: Client, name: str, one_off: OneOff) -> dict[str, Any] | None:
    """None if no supervisor runs."""
    if not os.path.isdir(client.data_dir):
        return None
    if os.access(client.data_dir, os.X_OK) and not client.has_survivor():
        return None
    pids = {"realm": holders.here(), "pid": one_off.pid, "keeper": one_off.keeper}
    try:
        answer: dict[str, Any] = client.ask("run", name=name, **pids)
    except Refused as refusal:
        if refusal.code != "unknown_command":
            raise
        why = "the supervisor runs a version without `run`: `durafold up -d` upgrades it"
        raise Refused(refusal.code, why) from None
    return answer


def _orders_while_down(
    client: Client, name: str, config_file: str | None, data_dir: str | None
) -> dict[str, Any]:
    from durafold.supervisor.one_off.choosing import choose_while_down

    if (uid := _supervisors_uid(client)) != os.geteuid():
        raise Refused("another_user", f"durafold is down: run this as its user, {_named(uid)}")
    orders = choose_while_down(name, load_config(config_file, data_dir)).orders
    say(f"the supervisor is not running, so what {name} would inherit comes from this shell")
    return orders


def _user_to_become(client: Client, name: str, user: dict[str, Any]) -> dict[str, Any] | None:
    if os.geteuid() == 0 and (uid := _supervisors_uid(client)) != 0:
        return _credentials_of_owner(client, uid)
    if os.geteuid() == 0:
        own = 0, os.getegid(), set(os.getgroups())
        return None if own == (user["uid"], user["gid"], set(user["groups"])) else user
    if (user["uid"], user["gid"]) != (os.geteuid(), os.getegid()):
        who = f"{_named(user['uid'])} with gid {user['gid']}"
        raise Refused("another_user", f"{name} runs as {who}: run this as that user, or as root")
    return None


def _credentials_of_owner(client: Client, uid: int) -> dict[str, Any]:
    """Root takes these from the kernel: a user's supervisor must not choose whom root runs as."""
    if pid := client.holder("owner") or client.holder("guardian"):
        uids, gids, groups = (
            [int(it) for it in surroundings.status_field(pid, field).split()]
            for field in ("Uid", "Gid", "Groups")
        )
        if set(uids) == {uid}:
            return {"uid": uid, "gid": gids[0], "groups": groups}
    why = f"the data folder belongs to {_named(uid)}, and no owner runs as that user"
    raise Refused("another_user", why)


def _supervisors_uid(client: Client) -> int:
    """The data folder may be root's and yet a user's supervisor's, as a container's volume is."""
    folder = client.data_dir
    try:
        return os.stat(folder).st_uid or os.stat(f"{folder}/{layout.SPECS}").st_uid
    except FileNotFoundError:
        return os.geteuid()


def _named(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
