"""Writes the generated parts of docs/reference.md: `python -m tests.compatibility.reference`."""

import ast
import inspect
import re
from pathlib import Path

import click

import durafold
from tests.compatibility import literals, names, supervisor, surface

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"

_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->\n)", re.DOTALL)
_EVERYWHERE = {"--config", "--data-dir"}
_WIDTH = 100


def page(with_metrics=True):
    """The metrics are found by running a supervisor. Without them, their table is left as it is."""
    blank = _GENERATED.sub("", text := PAGE.read_text())
    parts = {
        "python": _python,
        "command": _command,
        "errors": _errors,
        "codes": lambda: _other_codes(blank),
        "metrics": _metrics,
    }

    def generate(found):
        if found[2] == "metrics" and not with_metrics:
            return found[0]
        return "\n".join([found[1], *parts[found[2]](), "", found[3]])

    return _GENERATED.sub(generate, text)


def write():
    PAGE.write_text(page())


def _python():
    facts, public = names.derive(), names.exports()
    for module in (it.__name__ for it in names.modules()):
        own = [name for name in public if name.rpartition(".")[0] == module]
        yield from (f"### {module}", "", "```text")
        values = [it for it in own if facts[it].startswith("value")]
        yield from _wrapped("", [it.rpartition(".")[2] for it in values], "") if values else ()
        for name in sorted(own, key=lambda it: facts[it].startswith("class")):
            if name not in values:
                yield from _entry(name, public[name], facts)
        yield from ("```", "")


def _entry(name, thing, facts):
    short = name.rpartition(".")[2]
    if not isinstance(thing, type):
        yield from _signature("", short, facts[name])
        return
    members = {it[len(name) + 1 :]: facts[it] for it in facts if it.startswith(f"{name}.")}
    constructor = members.pop("__init__", None)
    if issubclass(thing, durafold.Error) and not constructor:
        return
    if short == "Engine" and name != "durafold.Engine":
        yield "class Engine  # " + _likeness(members, facts)
        return
    if "__enter__" in members or "__getitem__" in members:
        yield "# A context manager:" if "__enter__" in members else "# A mapping:"
    yield from _signature("", f"class {short}", constructor) if constructor else [f"class {short}"]
    taken = re.findall(r"(\w+)(?::|=)", constructor or "")
    fields = [it for it, fact in sorted(members.items()) if fact.startswith("attribute")]
    if fields := [f".{it}" for it in fields if it not in taken]:
        yield from _wrapped("    ", fields, "")
    for member, fact in members.items():
        if not fact.startswith(("attribute", "constant")) and not member.startswith("__"):
            yield from _signature("    ", f".{member}", fact)


def _likeness(members, facts):
    prefix = "durafold.Engine."
    lacking = {it.removeprefix(prefix) for it in facts if it.startswith(prefix)} - members.keys()
    how = "" if members["send"].startswith("async") else ", blocking in place of `await`"
    return f"As durafold.Engine{how}" + "".join(f", without {it}()" for it in sorted(lacking))


def _signature(indent, name, fact):
    """Without the types of the parameters, which an editor shows."""
    kind, signature = names.split(fact)
    parsed = names.parse(signature)
    for argument in ast.walk(parsed.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    listed = re.sub(r"Retry\([^)]*\)", "...", ast.unparse(parsed.args)).replace("=-3", "=DEVNULL")
    result = ast.unparse(parsed.returns) if parsed.returns else "None"
    if kind.endswith("with") and "Engine" in result:
        result = "Engine"
    lead = {"def": "", "async": "await ", "portable": "(await) "}.get(kind, f"{kind} ")
    ending = ")" if result in ("None", "Any") else f") -> {result}"
    return _wrapped(f"{indent}{lead}{name}(", listed.split(", "), ending)


def _wrapped(start, items, end, between=", "):
    lines, indent = [start], " " * (len(start) - len(start.lstrip()) + 8 * bool(start.strip()))
    for index, item in enumerate(items):
        word = item + (end if index == len(items) - 1 else between)
        if len(lines[-1] + word.rstrip()) > _WIDTH:
            lines.append(indent)
        lines[-1] += word
    return [it.rstrip() for it in lines]


def _command():
    yield "```text"
    for name, verb in supervisor.verbs():
        if not isinstance(verb, click.Group):
            usage = [name.removeprefix("durafold ")]
            usage += [_argument(it) for it in verb.params if isinstance(it, click.Argument)]
            options = [it for it in verb.params if isinstance(it, click.Option) and not it.hidden]
            flags = [f"[{_flag(it)}]" for it in options if not _EVERYWHERE & {*it.opts}]
            yield from (
                _wrapped(" ".join(usage) + " ", flags, "", " ") if flags else [" ".join(usage)]
            )
    yield "```"


def _argument(argument):
    if argument.metavar:
        return argument.metavar
    name = (_choices(argument) or argument.name.upper()) + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _flag(option):
    names = "/".join(option.opts + option.secondary_opts)
    if option.is_flag:
        return names
    numeric = isinstance(option.type, (click.types.IntParamType, click.types.FloatParamType))
    kind = "N" if numeric else option.type.name.upper()
    return f"{names} {option.metavar or _choices(option) or kind}"


def _choices(parameter):
    return "|".join(getattr(parameter.type, "choices", ()))


def _row(*cells):
    return "| " + " | ".join(it.replace("|", "\\|") for it in cells) + " |"


def _first_sentence(text):
    return re.split(
        r"(?<=\.) ", " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())
    )[0]


def _public_errors():
    found = names.exports().items()
    return {name: it for name, it in found if isinstance(it, type) and issubclass(it, Exception)}


def _errors():
    facts = names.derive()
    yield from ("| Class | Is a | `code` | Also has | Meaning |", "| --- " * 5 + "|")
    for name, cls in _public_errors().items():
        members = [it[len(name) + 1 :] for it in facts if it.startswith(f"{name}.")]
        base = facts[name].split()[1]
        inherited = [it.rpartition(".")[2] for it in facts if f".{base}." in it]
        more = sorted({*members} - {"code", "__init__", *inherited})
        fixed = facts[f"{name}.code"].startswith("constant") and "code" in vars(cls)
        yield _row(
            f"`{name.removeprefix('durafold.')}`",
            f"`{base}`",
            f"`{cls.code}`" if fixed else "varies",
            ", ".join(f"`{it}`" for it in more),
            _first_sentence(cls.__doc__),
        )


def _other_codes(typed):
    """Those that have neither a class nor a row."""
    shown = {it.code for it in _public_errors().values()} | {*re.findall(r"`(\w+)`", typed)}
    if others := [f"`{it}`" for it in sorted(literals.codes().keys() - shown)]:
        yield from _wrapped("", ["Others: " + others[0], *others[1:]], ".")


def _metrics():
    facts = surface.OF_A_LOG.derive() | surface.OF_A_SUPERVISOR.derive()
    yield from ("| Metric | Type | Labels |", "| --- | --- | --- |")
    for name, kind in sorted(facts.items()):
        if name.startswith("metric ") and kind:
            labels = [f"`{it.split()[-1]}`" for it in sorted(facts) if it.startswith(f"{name} ")]
            yield _row(f"`{name.split()[1]}`", kind, ", ".join(labels))


if __name__ == "__main__":
    write()
