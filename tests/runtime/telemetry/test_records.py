"""The fields of the `durafold` logger's records. They need no OpenTelemetry."""

import logging

import pytest

from durafold import Attempt, Handler, Reaction, Reader, Retry
from durafold.blocking import open_engine
from tests.runtime.telemetry.jobs import Begin, Work, job

TWICE = Retry(delay=0, attempts=2)


def fail(effect: Work, attempt: Attempt):
    raise OSError


def react(effect: Work, reader: Reader):
    raise OSError


def fields_of_failures(folder, handler, caplog):
    with open_engine(folder, [job], handlers=[handler]) as engine:
        engine.send(job, "a", Begin())
        engine.wait(job, "a", lambda _: engine.pending_effects()[0].parked, timeout=60)
    return {(it.machine, it.key, it.effect, it.attempt) for it in caplog.records}


@pytest.mark.parametrize("handler", [Handler(fail, retry=TWICE), Reaction(react, retry=TWICE)])
def test_a_failure_is_logged_with_its_machine_key_effect_and_attempt(tmp_path, caplog, handler):
    fields = fields_of_failures(tmp_path, handler, caplog)
    assert ("job", "a", "Work", 1) in fields
    assert fields <= {("job", "a", "Work", 1), ("job", "a", "Work", 2)}


def test_any_record_can_be_formatted_with_the_fields(caplog):
    logging.getLogger("durafold").warning("about nothing")
    formatter = logging.Formatter("%(machine)s %(key)s %(effect)s %(attempt)s")
    assert formatter.format(*caplog.records) == "None None None None"


def test_a_name_that_the_application_has_taken_is_left_to_it(tmp_path, caplog):
    usual = logging.getLogRecordFactory()

    def with_the_host(*args, **kwargs):
        record = usual(*args, **kwargs)
        record.machine = "web-1"
        return record

    logging.setLogRecordFactory(with_the_host)
    try:
        fields = fields_of_failures(tmp_path, Handler(fail, retry=TWICE), caplog)
    finally:
        logging.setLogRecordFactory(usual)
    assert fields == {("web-1", "a", "Work", 1), ("web-1", "a", "Work", 2)}
