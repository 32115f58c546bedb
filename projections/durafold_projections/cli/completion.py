"""`durafold completion`, and the words that a shell is offered."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class

from durafold import Error
from durafold.core.machine import AnyMachine
from durafold_projections.cli.options import resolve_data_dir

_MOST_WORDS = 1000
_PATHS = {"config_file": "file", "data_dir": "dir", "path": "dir", "html": "file"}
_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "KILL", "USR1", "USR2", "WINCH")
_Words = Callable[[click.Context], Iterable[str]]

# click's own script takes the words as bash splits them, which breaks `--app MODULE:ATTR` in three.
_BASH = r"""_durafold_completion() {
    local words=() word glued= kind
    for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
        if [[ $word == [:=] || ( $glued && $word ) ]]; then
            words[${#words[@]}-1]+=$word
        else
            words+=("$word")
        fi
        [[ $word == [:=] ]] && glued=1 || glued=
    done
    local typed=${words[${#words[@]}-1]} IFS=$' \t\n'
    typed=${typed#--*=}
    COMPREPLY=()
    while IFS=, read -r kind word; do
        case $kind in
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
            plain) COMPREPLY+=("${word#"${typed%"${typed##*:}"}"}") ;;
        esac
    done < <(env COMP_WORDS="${words[*]}" COMP_CWORD=$((${#words[@]} - 1)) \
        _DURAFOLD_COMPLETE=bash_complete "$1" 2>/dev/null)
}
complete -F _durafold_completion durafold"""


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    In ~/.bashrc:                 eval "$(durafold completion bash)"
    In ~/.zshrc, after compinit:  eval "$(durafold completion zsh)"
    In config.fish:               durafold completion fish | source
    """
    if shell == "bash":
        click.echo(_BASH)
        return
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(ctx.find_root().command, {}, "durafold", "_DURAFOLD_COMPLETE").source())


def equip(command: click.Command) -> None:
    """Teaches a verb's parameters their words. It goes by their names, so no verb has to."""
    for parameter in command.params:
        offer = None
        if kind := _PATHS.get(parameter.name or ""):
            offer = functools.partial(_offer_paths, kind)
        elif words := _words_for(command.name or "", parameter.name or ""):
            offer = functools.partial(_offer_words, words)
        if offer and not isinstance(parameter.type, click.Choice):
            parameter.shell_complete = offer  # type: ignore[method-assign]


def _words_for(verb: str, parameter: str) -> _Words | None:
    if parameter in ("name", "names"):
        return _processes
    if (verb, parameter) == ("why", "words"):
        return lambda ctx: (*_processes(ctx), *_releases(ctx))
    if parameter == "projection_name":
        return _projections
    if (verb, parameter) == ("rollback", "release"):
        return _releases
    if (verb, parameter) == ("signal", "which"):
        return lambda ctx: _SIGNALS
    if verb == "list" and parameter in ("where", "order_by"):
        return _fields
    if verb in ("list", "erase") and parameter == "machine":
        return lambda ctx: (*_machines(ctx), *_recorded_machines(ctx))
    if parameter == "machine":
        return _own_machines if verb == "send" else _machines
    if (verb, parameter) == ("send", "command"):
        return _commands
    return None


def _offer_paths(kind: str, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type=kind)]


def _offer_words(words: _Words, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    try:
        found = sorted({word for word in words(ctx) if word.startswith(incomplete)})
        # `web#1` and `web:v2` come once their mark is typed, so that `w` completes to `web`.
        found = [it for it in found if all(mark in incomplete for mark in "#:" if mark in it)]
    except (Error, OSError):  # An error message would land in the middle of the user's line.
        return []
    return [CompletionItem(word) for word in found[:_MOST_WORDS] if _is_one_word(word)]


def _is_one_word(word: str) -> bool:
    """bash inserts a word as it is, and a copied log may have come from anywhere."""
    return all(character.isalnum() or character in "_.-#@:" for character in word)


def _given(ctx: click.Context, name: str) -> str | None:
    value = ctx.params.get(name)
    return os.path.expanduser(value) if isinstance(value, str) else None


def _status(ctx: click.Context) -> dict[str, Any]:
    from durafold.supervisor.control.client import Client

    client = Client(resolve_data_dir(_given(ctx, "config_file"), _given(ctx, "data_dir")))
    return client.status() if os.path.isdir(client.data_dir) else {}


def _processes(ctx: click.Context) -> Iterable[str]:
    """The supervisor's, and those of the config that it has yet to hear of."""
    from durafold.supervisor.config import file as config_file
    from durafold.supervisor.config import procfile

    for row in _status(ctx).get("processes", ()):
        for name in (row["name"], row["key"]):
            yield from (name, name.partition("#")[0])
    if _given(ctx, "data_dir") is None:
        given = _given(ctx, "config_file")
        file = procfile.chosen(given)
        document = procfile.load(file) if procfile.is_procfile(file) else config_file.peek(given)
        tables = document.get("process")
        yield from tables if isinstance(tables, dict) else ()


def _releases(ctx: click.Context) -> Iterable[str]:
    return (it["id"] for it in _status(ctx).get("releases", ()))


def _projections(ctx: click.Context) -> Iterable[str]:
    from durafold.projections.built_in import BUILT_IN

    return BUILT_IN


def _apps(ctx: click.Context) -> list[AnyMachine]:
    from durafold_projections.cli.apps import load_apps

    apps = ctx.params.get("apps")
    return load_apps(apps) if isinstance(apps, tuple) else []


def _own_machines(ctx: click.Context) -> Iterable[str]:
    return (machine.name for machine in _apps(ctx))


def _machines(ctx: click.Context) -> Iterable[str]:
    from durafold.supervisor.builtin import MACHINES

    return (machine.name for machine in (*MACHINES, *_apps(ctx)))


def _commands(ctx: click.Context) -> Iterable[str]:
    chosen = (machine for machine in _apps(ctx) if machine.name == ctx.params.get("machine"))
    return (cls.__stored_name__ for machine in chosen for cls in machine.commands)


def _recorded_machines(ctx: click.Context) -> Iterable[str]:
    from durafold.log.reading import open_source

    try:
        source = open_source(resolve_data_dir(_given(ctx, "config_file"), _given(ctx, "data_dir")))
    except Error:
        return ()
    return (it.machine for it in source.read_revisions().revisions)


def _fields(ctx: click.Context) -> Iterable[str]:
    from durafold.supervisor.builtin import MACHINES

    named = (ctx.params.get("machine"), *ctx.args)
    chosen = next((it for it in (*_apps(ctx), *MACHINES) if it.name in named), None)
    return chosen.index if chosen else ()
