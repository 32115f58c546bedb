import compileall
import itertools
import logging
import os
import sys

import pytest


def pytest_configure(config):
    """Tests start the command hundreds of times, also where Python is told to write no bytecode."""
    if not hasattr(config, "workerinput"):
        for folder in ("engine", "projections", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)
    # With a closed folder on PATH, as after `su`, a missing program is "Permission denied".
    searchable = [it for it in os.get_exec_path() if os.access(it, os.X_OK)]
    os.environ["PATH"] = os.pathsep.join(searchable)


def pytest_sessionfinish():
    """xdist kills a worker that is slow to exit, which would lose all that it has measured."""
    if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
        measuring.save()


@pytest.fixture(autouse=True)
def _same_seeds_in_any_order(monkeypatch):
    """A simulated engine draws the same ids in a whole run as when its test runs alone."""
    if hosts := sys.modules.get("tests.support.hosts"):
        monkeypatch.setattr(hosts.SeededHost, "_seeds", itertools.count())


@pytest.fixture(autouse=True)
def _same_logging_in_any_order():
    """Some verbs set the level, and some tests run them in this process."""
    yield
    logging.getLogger("durafold").setLevel(logging.NOTSET)


# Most of these start a supervisor for each test, which takes seconds.
THOROUGH = (
    "tests/end_to_end/",
    "tests/fuzz/test_properties.py",
    "tests/supervisor/instance/test_comparing.py",
    "tests/supervisor/instance/test_environment.py",
    "tests/supervisor/instance/test_stores.py",
    "tests/privacy/test_supervisor.py",
)
EXCEPT = ("tests/end_to_end/test_lifecycle.py",)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if "soak" not in config.option.markexpr:  # Even if it is in a module that is all thorough.
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    for item in items:
        if item.nodeid.startswith(THOROUGH) and not item.nodeid.startswith(EXCEPT):
            item.add_marker(pytest.mark.thorough)
        # The timeout is for hangs. A thorough test may compute for minutes on a busy machine.
        if item.get_closest_marker("thorough") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield))


def _refuse_skip(report):
    """CI installs all that tests need, so a skip there hides something, unless it's the kernel."""
    if os.environ.get("CI") and report.skipped and "kernel" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
