"""Error codes and environment variables, which are found in the source."""

import ast
import functools
import re
from pathlib import Path

import durafold
import durafold_projections

_CODE = re.compile(r"[a-z]+(_[a-z]+)*")
_NAMES_A_CODE = re.compile(r"(\w*_)?codes?|_MEANINGS", re.IGNORECASE)
_VARIABLE = re.compile(
    r'"((?:DURAFOLD|BOAT|LITESTREAM|AWS)_[A-Z_]+|PORT|NO_COLOR|NOTIFY_SOCKET)(?:"|(?<=_)\{)'
)
_NOT_OURS = ("boat/service.py", "boat/faults.py")
"""The simulator's codes are those of Boat."""
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_WANTED = (ast.Assign, ast.AnnAssign, ast.Call, ast.ClassDef, *_FUNCTIONS)


@functools.cache
def sources():
    packages = (Path(it.__file__).parent for it in (durafold, durafold_projections))
    files = sorted(it for package in packages for it in package.rglob("*.py"))
    return {it: it.read_text() for it in files if not str(it).endswith(_NOT_OURS)}


def variables():
    found = (it for source in sources().values() for it in _VARIABLE.findall(source))
    return {it + "NAME" * it.endswith("_"): "" for it in found}


@functools.cache
def codes():
    return codes_in(sources())


def codes_in(sources):
    """Every text that is assigned to, or passed as, something that is named `code`."""
    nodes = [
        (file.parent, node)
        for file, source in sources.items()
        if re.search(r"(?i)\bcodes?\b|_code|Refused|Failure|[A-Z]\w*Error\(\s*\"\w+\",", source)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, _WANTED)
    ]
    places, constants, expressions = _places_of_codes(nodes), {}, []
    for folder, node in nodes:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            name = _name(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name.isupper():
                constants[name] = node.value
            if _NAMES_A_CODE.fullmatch(name):
                expressions.append(node.value)
        elif isinstance(node, ast.Call):
            expressions += [it.value for it in node.keywords if it.arg == "code"]
            if _NAMES_A_CODE.fullmatch(_name(getattr(node.func, "value", None))):
                expressions.append(node)
            known = places.get(_name(node.func), {})
            for place in known.get(folder) or set().union(*known.values()):
                expressions += [] if place is None else node.args[place : place + 1]
    found = (text for it in expressions for text in _texts(it, constants))
    return {text: "" for text in found if _CODE.fullmatch(text)}


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _places_of_codes(nodes):
    """By the name and the folder of a function or a class, which of its arguments is a code."""
    places = {}
    for folder, node in nodes:
        if isinstance(node, ast.ClassDef):
            init = [it for it in node.body if getattr(it, "name", None) == "__init__"]
            fields = [_name(it.target) for it in node.body if isinstance(it, ast.AnnAssign)]
            names = _arguments(init[0]) if init else fields
            if not names and "Refused" in map(_name, node.bases):
                names = ["code"]
        elif isinstance(node, _FUNCTIONS) and node.name != "__init__":
            names = _arguments(node)
        else:
            continue
        place = names.index("code") if "code" in names else None
        places.setdefault(node.name, {}).setdefault(folder, set()).add(place)
    return places


def _arguments(function):
    return [it.arg for it in function.args.args if it.arg not in ("self", "cls")]


def _texts(node, constants):
    """The literals that an expression can come to. Of a pair, the first is the code."""
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.IfExp(_, one, other):
            inside = [one, other]
        case ast.BoolOp(_, inside) | ast.Dict(_, inside):
            pass
        case ast.Call(ast.Attribute(table, "get"), [_, *default]):
            inside = [table, *default]
        case ast.Subscript(first) | ast.Tuple([first, _]):
            inside = [first]
        case _:
            inside = [constants[_name(node)]] if _name(node) in constants else []
    return [text for it in inside for text in _texts(it, constants)]
