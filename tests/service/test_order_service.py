"""fixtures/order_service under uvicorn, killed and upgraded while orders come in."""

import os
import signal
import subprocess
import sys

import pytest

from tests.service.partners import Partners
from tests.service.running import (
    DECLINED,
    OUT_OF_STOCK,
    SOFA,
    SOURCE,
    TEA,
    Customers,
    Service,
    eventually,
)
from tests.support.postgres import place  # noqa: F401

pytest.importorskip("fastapi")
pytestmark = pytest.mark.thorough

NEW_STEP = """
@step
async def screen(attempt: Attempt) -> None:
    (await post("/screenings", attempt)).raise_for_status()
"""
NEW_WAY = """
        if run.changed("screening"):
            await screen()"""


def test_the_service_passes_its_own_tests(tmp_path):
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    environment = {**os.environ, "PYTEST_ADDOPTS": "", "ORDERS_LOG": str(tmp_path / "real")}
    ran = subprocess.run(argv, cwd=SOURCE, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-5000:]
    assert not (tmp_path / "real").exists()


def kill_a_worker_that_has_charged(service, partners):
    """Returns the order whose charge was made, and whose answer the worker never had."""

    def find_one():
        callers = ((order, service.worker_at(port)) for order, port in partners.held[-1:])
        return next((it for it in callers if it[1]), None)

    with partners.holding_answers():
        order, worker = eventually(find_one)
        os.kill(worker, signal.SIGKILL)
    # Another worker takes over. uvicorn may be slow to replace one that dies while it is pinged.
    eventually(lambda: partners.calls["/charges", order] > 1)
    return order


def kill_all_after_a_charge(service, partners):
    with partners.holding_answers():
        order, _ = eventually(lambda: partners.held)[0]
        service.kill()
    service.start()
    service.await_workers()
    return order


def add_a_step(service):
    file, stage = service.folder / "orders.py", 'run.set_stage("fulfilling")'
    text = file.read_text().replace(stage, stage + NEW_WAY)
    file.write_text(text.replace("\nasync def fulfil(", f"{NEW_STEP}\n\nasync def fulfil("))
    service.replace_workers()


def expected_of(details):
    """The last phase, and the charges, shipments and refunds."""
    if details is DECLINED:
        return "failed", 0, 0, 1
    return ("failed", 1, 0, 1) if details is OUT_OF_STOCK else ("succeeded", 1, 1, 0)


@pytest.mark.parametrize("store", ["folder", "postgresql"])
@pytest.mark.parametrize(
    ("workers", "kills", "pause"), [(2, 1, 0.5), pytest.param(3, 5, 0.03, marks=pytest.mark.soak)]
)
def test_no_acknowledged_order_is_lost_or_charged_twice(
    request, tmp_path, store, workers, kills, pause
):
    location = tmp_path / "log"
    if store == "postgresql":
        location = request.getfixturevalue("place").at(lease=2)
    with (
        Partners() as partners,
        Service(tmp_path / "service", location, partners, workers) as service,
    ):
        with Customers(service, count=2, pause=pause) as customers:
            service.await_workers()
            unapproved, private = customers.place(SOFA), customers.place(TEA)
            interrupted = []
            for _ in range(kills):
                for kill in (kill_a_worker_that_has_charged, kill_all_after_a_charge):
                    interrupted.append(kill(service, partners))
                    customers.await_more(5)

            partners.unavailable.add("piano")
            half_done = customers.place({**TEA, "item": "piano"})
            eventually(lambda: partners.count("/charges", half_done))
            add_a_step(service)
            partners.unavailable.clear()
            customers.approve(unapproved)
            new = customers.place(TEA)

            assert service.await_end(private) == "succeeded"
            assert service.ask("DELETE", f"/orders/{private}") == (204, None)
            assert service.ask("PUT", f"/orders/{private}", TEA) == (409, {"detail": "erased"})
            customers.await_more(5)

        del customers.acknowledged[private]
        paths = ("/charges", "/shipments", "/refunds")
        for order, details in customers.acknowledged.items():
            found = (service.await_end(order), *(partners.count(it, order) for it in paths))
            assert found == expected_of(details), order
            assert partners.count("/screenings", order) <= 1
        assert [it for it in interrupted if partners.calls["/charges", it] < 2] == []
        screened = [partners.count("/screenings", it) for it in (half_done, unapproved, new)]
        assert screened == [0, 1, 1]
        assert service.ask("GET", f"/orders/{private}")[0] == 404
        assert service.ask("GET", "/stuck-orders") == (200, {"orders": {}, "next": None})
        assert service.ask("GET", "/health") == (200, {"ok": True})
        print(len(customers.acknowledged), "orders")
