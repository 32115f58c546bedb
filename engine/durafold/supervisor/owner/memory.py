"""Keeps an idle owner small."""

import contextlib
import gc
import importlib.util
import sys
import threading

_SELDOM_USED = ("ssl", "idna", "shutil", "tempfile", "tomllib")
"""Most owners import them, chiefly through trio, and never call them. They take over 2 MiB."""


def defer_imports() -> None:
    for name in _SELDOM_USED:
        if name not in sys.modules:
            _defer(name)


def _defer(name: str) -> None:
    """The module runs when an attribute is first read. importlib's LazyLoader won't do, since a
    later `import` statement sets it off."""
    spec = importlib.util.find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        return
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    lock, has_begun = threading.RLock(), False

    def load(attribute: str) -> object:
        nonlocal has_begun
        with lock:
            if not has_begun:
                has_begun = True
                loader.exec_module(module)
        return object.__getattribute__(module, attribute)

    vars(module)["__getattr__"] = load


def give_back() -> None:
    """Returns to the system what the start has used and freed."""
    import ctypes

    gc.collect()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
