"""The public Python names, with their signatures.

Types are written without the arguments of durafold's own generic classes, and in one way whatever
the version of Python.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
import types
import typing

import durafold

HANDED_OUT = {
    *("Engine", "Context", "PendingEffect", "Receipt", "Record", "Snapshot"),
    *("BoxRecord", "Call", "ReadyBox", "Sandbox", "Lease"),
    *("Connection", "Entry", "Exit", "Result"),
    *("CleanupRow", "OwnerRow", "ProcessRow", "ReleaseRow", "Rows", "TimerRow"),
    *("Closed", "Run", "Saved", "Status"),
    *("Failure", "Flow", "FlowState", "Start", "Step", "StepEffect", "Wait", "Slot", "Timetable"),
    *("FlowOptions", "StepOptions", "History", "Message", "Parent"),
    *("Checked", "Exploration", "Scenario", "Scene", "Transition"),
}
"""Classes that only durafold makes. Their constructors are private."""
RAISED_BY_USERS = {"AttemptFailed", "ProviderError", "Refused"}
"""The errors whose constructors are public."""

_BASES = {"Command", "Effect", "Event", "State"}
_PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__len__", "__getitem__", "__call__")
_NONE = inspect.Parameter.empty


def modules():
    """`durafold`, and the modules in it that have an `__all__`."""
    inside = [f"durafold.{it.name}" for it in pkgutil.iter_modules(durafold.__path__)]
    found = [importlib.import_module(it) for it in inside if "._" not in it]
    return [durafold, *(it for it in found if hasattr(it, "__all__"))]


def exports():
    return {f"{it.__name__}.{name}": getattr(it, name) for it in modules() for name in it.__all__}


def derive():
    facts, public = {}, exports()
    classes = [it for it in public.values() if isinstance(it, type)]
    for name, thing in public.items():
        if isinstance(thing, type):
            facts[name] = _class(thing, classes)
            facts |= {f"{name}.{member}": fact for member, fact in _members(thing)}
        elif typing.get_origin(thing) is typing.Union:
            facts[name] = "value UnionType"
        elif callable(thing):
            facts[name] = _function(thing)
        else:
            kinds = [it for it in type(thing).__mro__ if it in classes or not _is_ours(it)]
            facts[name] = f"value {kinds[0].__name__}"
    return facts


def _is_ours(thing):
    return thing.__module__.partition(".")[0] == "durafold"


def _class(cls, classes):
    bases = [it for it in cls.__mro__[1:] if it in classes or it.__module__ == "builtins"]
    return " ".join(["class", *(it.__name__ for it in bases if it not in (object, BaseException))])


def _members(cls):
    if _is_constructed(cls):
        yield "__init__", "def " + _signature(cls)
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        found |= {name: "attribute Any" for name in _assigned(base) if name not in found}
        for name, member in vars(base).items():
            if not name.startswith("_") or name in _PROTOCOLS:
                found[name] = _member(member)
        for name, hint in inspect.get_annotations(base).items():
            if not name.startswith("_"):
                found[name] = f"attribute {type_text(hint)}"
    if issubclass(cls, durafold.Error) and "code" not in _assigned(cls):
        found["code"] = f"constant {cls.code!r}"
    yield from found.items()


def _is_constructed(cls):
    if issubclass(cls, BaseException):
        return cls.__name__ in RAISED_BY_USERS
    return cls.__name__ not in HANDED_OUT | _BASES and not getattr(cls, "_is_protocol", False)


def _assigned(cls):
    """The public attributes that the class's own methods set."""
    methods = [it for it in vars(cls).values() if inspect.isfunction(it)]
    written = [it for it in methods if it.__code__.co_filename == inspect.getfile(cls)]
    sources = map(inspect.getsource, written)
    return {
        node.attr
        for source in sources
        if re.search(r"self\.[a-z]\w*(:.*|,.*)? = ", source)
        for node in ast.walk(ast.parse(textwrap.dedent(source)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", None) == "self" and not node.attr.startswith("_")
    }


def _member(member):
    if isinstance(member, property):
        return f"attribute {type_text(inspect.signature(member.fget).return_annotation)}"
    if isinstance(member, staticmethod):
        return _function(member.__func__)
    if isinstance(member, classmethod):
        return _function(member.__func__, skip=1)
    if type(member).__name__ == "portable_method":
        return "portable " + _signature(member.__get__(None, object), skip=1)
    return _function(member, skip=1) if inspect.isfunction(member) else "attribute Any"


def _function(function, skip=0):
    if function is durafold.replace:  # msgspec's, whose signature is not ours to show.
        return "def (value, /, **changes)"
    kind = "async" if inspect.iscoroutinefunction(function) else "def"
    if type(function).__name__ == "portable":
        kind = "portable"
    elif inspect.isasyncgenfunction(getattr(function, "__wrapped__", None)):
        kind = "async with"
    elif inspect.isgeneratorfunction(getattr(function, "__wrapped__", None)):
        kind = "with"
    return f"{kind} {_signature(function, skip)}"


class _Text(str):
    __repr__ = str.__str__


def _signature(function, skip=0):
    signature = inspect.signature(function)
    parameters = [
        it.replace(
            annotation=_NONE if it.annotation is _NONE else _Text(type_text(it.annotation)),
            default=_NONE if it.default is _NONE else _Text(_default(it.default)),
        )
        for it in list(signature.parameters.values())[skip:]
    ]
    text, result = str(inspect.Signature(parameters)), signature.return_annotation
    return text if isinstance(function, type) else f"{text} -> {type_text(result)}"


def _default(value):
    plain = isinstance(value, (str, int, float, tuple, type(None), durafold.Retry))
    return repr(value) if plain else "..."


def type_text(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        return re.sub(r"\[.*\]", "", hint).rpartition(".")[2]
    if isinstance(hint, typing.TypeVar):
        return type_text(hint.__bound__ or typing.Any)
    if isinstance(hint, list):
        return f"[{', '.join(map(type_text, hint))}]"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(type_text, arguments)))
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin in (typing.Annotated, typing.ClassVar):
        return type_text(arguments[0])
    if origin is not None:
        bare = _is_ours(origin) or not arguments
        return origin.__name__ + ("" if bare else type_text(list(arguments)))
    spelled = {None: "None", type(None): "None", ...: "...", _NONE: "Any"}
    return spelled.get(hint) or hint.__name__


def change(old, new):
    """How `new` breaks a program that was written against `old`, or None."""
    (kind, was), (now_kind, now) = split(old), split(new)
    if kind != now_kind:
        return f"was `{kind}` and is `{now_kind}`"
    if kind == "class":
        lost = set(was.split()) - set(now.split())
        return f"is no longer a {min(lost)}" if lost else None
    if kind in ("attribute", "value", "constant"):
        return _result_change(was, now) if kind != "constant" else f"is no longer {was}"
    was, now = parse(was), parse(now)
    return _parameters_change(was.args, now.args) or _result_change(
        *(ast.unparse(it.returns) if it.returns else "" for it in (was, now))
    )


def split(fact):
    return re.fullmatch(r"(async with|\w+) ?(.*)", fact).groups()


def parse(signature):
    return ast.parse(f"def _{signature}: ...").body[0]


def _alternatives(text):
    def within(node):
        if isinstance(node, ast.BinOp):
            return within(node.left) | within(node.right)
        return {ast.unparse(node)}

    return within(ast.parse(text or "Any", mode="eval").body)


def _accepted(node):
    """An iterable of more types, or a function that may return more, still takes the old ones."""
    match node:
        case ast.BinOp(left, _, right):
            return _accepted(left) | _accepted(right)
        case ast.Subscript(ast.Name("Iterable"), item):
            return {f"Iterable[{it}]" for it in _accepted(item)}
        case ast.Subscript(ast.Name("Callable"), ast.Tuple([given, result])):
            return {f"Callable[{ast.unparse(given)}, {it}]" for it in _accepted(result)}
    return {ast.unparse(node)}


def _result_change(was, now):
    """A result may be of fewer types, and may gain a literal, as a list of states does."""
    gained = _alternatives(now) - _alternatives(was)
    lost = _alternatives(was) - _alternatives(now)
    broken = [it for it in gained if it[0] != "'"] + [it for it in lost if it[0] == "'"]
    return f"was {was} and is {now}" if broken and was != "Any" else None


class _Parameter(typing.NamedTuple):
    position: int | None
    named: bool
    types: set
    default: str | None


def _parameters(arguments):
    """By name; those that can't be given by name, by position."""
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults
    every = zip([*ordered, *arguments.kwonlyargs], defaults + arguments.kw_defaults, strict=True)
    return {
        it.arg: _Parameter(
            ordered.index(it) if it in ordered else None,
            it not in arguments.posonlyargs,
            _accepted(it.annotation or ast.Name("Any")),
            default and ast.unparse(default),
        )
        for it, default in every
    }


def _is_taken(kind, kinds):
    widest = {"Any", "object", *(["Iterable[object]"] if kind.startswith("Iterable[") else [])}
    return kind in kinds or bool(kinds & widest)


def _parameters_change(was, now):
    if (was.vararg and not now.vararg) or (was.kwarg and not now.kwarg):
        return "no longer takes any number of arguments"
    present = _parameters(now)
    for name, old in _parameters(was).items():
        same_place = [key for key, it in present.items() if it.position == old.position]
        new = present.pop(name if old.named or not same_place else same_place[0], None)
        if new is None or (old.named and not new.named):
            return f"no longer takes {name}="
        if old.position not in (None, new.position):
            return f"takes {name} in another place"
        if old.default not in (None, new.default):
            return f"has lost the default {name}={old.default}"
        if not all(_is_taken(it, new.types) for it in old.types):
            return f"takes fewer types for {name}"
    for name, new in present.items():
        if new.default is None or (was.vararg and new.position is not None):
            return f"now needs {name}"
    return None


def addition(name, fact, recorded):
    """Users implement a protocol, so one more method is one more duty."""
    owner = name.rpartition(".")[0]
    if owner in recorded and getattr(exports().get(owner), "_is_protocol", False):
        return "is a new member of a protocol"
    return None
