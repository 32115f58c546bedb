"""Providers that are not like Boat."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from durafold import box
from tests.kits.box.site import fails


class Least:
    """Has only what is required. `troubles` strike creates, after they are carried out unless
    their verdict says otherwise."""

    account, key_seconds = "least", 3600

    def __init__(self, id="box-{}", **members):
        self.boxes, self.keys, self.troubles, self._id = {}, {}, [], id
        self.arrived, self.gate = threading.Event(), threading.Event()
        self.gate.set()
        vars(self).update(members)

    def body(self, ttl_seconds):
        return ""

    async def create(self, key, body):
        self.arrived.set()
        await trio.to_thread.run_sync(self.gate.wait, 60)
        trouble = self.troubles.pop(0) if self.troubles else None
        if trouble in (None, "unknown") and not (self.key_seconds and key in self.keys):
            self.keys[key] = self._id.format(len(self.boxes))
            self.boxes[self.keys[key]] = "ready"
        if trouble:
            raise box.ProviderError("provider_unavailable", "the line is down", trouble)
        return self.keys[key]

    async def look(self, box_id):
        return box.Sighting(box_id, self.boxes.get(box_id, "gone"))

    async def resume(self, box_id):
        self.boxes[box_id] = "ready"

    async def stop(self, box_id):
        self.boxes[box_id] = "stopped"

    async def run(self, box_id, command, timeout):
        if self.boxes[box_id] != "ready":
            raise box.ProviderError("box_not_ready", "it is stopped", "refused")
        return box.ExecResult("finished", 0)

    async def delete(self, box_id):
        del self.boxes[box_id]
        return "operation 1"


class Inheriting(Least, box.Provider):
    pass


async def nothing(*arguments):
    return None


async def unsupported(*arguments):
    raise NotImplementedError


OPTIONAL = ("desktop", "rename", "search", "deleting")


@pytest.mark.parametrize(
    "make",
    [
        Least,
        Inheriting,
        lambda: Least(**dict.fromkeys(OPTIONAL, nothing)),
        lambda: Least(**dict.fromkeys(OPTIONAL, unsupported)),
        lambda: Least("{}.eu"),
        lambda: Least("arn:cloud:é 1:vm/{}"),
        lambda: Least("x" * 999 + "{}"),
        lambda: Least(key_seconds=0),
        lambda: Least(key_seconds=math.inf),
    ],
)
def test_a_box_goes_through_its_life_on_a_provider_unlike_boat(site, make):
    with site.serve(provider := make()) as boxes:
        ready = boxes.ensure("ada")
        assert (ready.desktop_url, ready.created, [ready.box_id]) == (None, True, [*provider.boxes])
        assert boxes.stop("ada") == ready.box_id and boxes.exec("ada", "true").exit_code == 0
        boxes.forget("ada")
        boxes.adopt("bob", ready.box_id)
        assert boxes.unowned() == [] and boxes.resource(ready.box_id).name == ready.box_id
        assert boxes.delete("bob") == ready.box_id and not provider.boxes


def test_a_lost_reply_is_recovered_with_keys_that_never_expire(site):
    with site.serve(provider := Least(key_seconds=math.inf, troubles=["unknown"])) as boxes:
        assert [boxes.ensure("ada").box_id] == list(provider.boxes)


def test_without_keys_a_create_whose_reply_was_lost_is_never_sent_again(site):
    with site.serve(provider := Least(key_seconds=0, troubles=["unknown"])) as boxes:
        for _ in range(2):
            fails("key_expired", boxes.ensure, "ada")
        [box_id] = provider.boxes
        boxes.adopt("ada", box_id)
        assert boxes.ensure("ada").box_id == box_id


def test_without_keys_a_create_that_never_left_needs_no_operator(site):
    with site.serve(provider := Least(key_seconds=0, troubles=["later"])) as boxes:
        assert "the line is down" in fails("provider_unavailable", boxes.ensure, "ada")
        assert [boxes.ensure("ada").box_id] == list(provider.boxes)


def test_without_keys_a_second_caller_shares_the_create_that_is_under_way(site):
    provider = Least(key_seconds=0)
    provider.gate.clear()
    with site.serve(provider) as boxes, ThreadPoolExecutor() as pool:
        first = pool.submit(boxes.ensure, "ada")
        assert provider.arrived.wait(60)
        second = pool.submit(boxes.ensure, "ada")
        boxes.engine.wait(box.MACHINES[0], "ada", lambda it: not it.creator, timeout=60)
        provider.gate.set()
        assert [first.result().box_id] == [second.result().box_id] == list(provider.boxes)


def test_an_expiring_box_is_not_handed_out_by_a_provider_that_can_not_extend_it(site):
    async def look(box_id):
        return box.Sighting(box_id, "ready", expiring=True)

    with site.serve(Least(look=look)) as boxes:
        boxes.adopt("ada", "old")
        assert "about to stop" in fails("provider_unavailable", boxes.ensure, "ada")


def test_an_id_that_is_no_text_is_named_and_the_key_is_kept(site):
    async def create(key, body):
        return 42

    with site.serve(Least(create=create)) as boxes:
        message = fails("provider_unavailable", boxes.ensure, "ada")
        assert "returned 42" in message and "key is kept" in message


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ({"key_seconds": None}, "key_seconds"),
        ({"key_seconds": math.nan}, "key_seconds"),
        ({"key_seconds": -1}, "key_seconds"),
        ({"account": "a b"}, "account"),
        ({"stop": None}, "no method stop"),
    ],
)
def test_an_unsound_provider_is_refused_by_what_is_wrong(members, named):
    assert named in fails("bad_argument", box.handlers, Least(**members))
