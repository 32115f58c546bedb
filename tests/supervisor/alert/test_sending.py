"""What a receiver gets, and what becomes of its answers."""

import pytest

from durafold.supervisor.alert import message, posting
from durafold.supervisor.alert import vocabulary as v
from tests.supervisor.alert.webhook import serving
from tests.support.ports import free_port

ORIGIN = {"host": "a", "folder": "/srv/shop", "alert": "ops"}


def letter(names, *whys):
    troubles = (v.Trouble(it, f"{it} is ill", "process", it) for it in names)
    incidents = tuple(v.Incident(it.name, "task", it, 1.0) for it in troubles)
    return message.letter(v.Message("id", "task", "firing", 2.0, incidents), ORIGIN, whys)


@pytest.fixture
def webhook():
    with serving() as server:
        yield server


async def post(url, timeout=60.0):
    bodies = [letter("a", "because").json(), letter("a").json()]
    return await posting.send(posting.Post(url, {}, timeout, bodies))


def test_the_text_is_short_and_the_fields_have_every_name():
    long = "\n".join(["the summary", *["a line of its story"] * 500, "the last output"])
    body = letter([f"host{number}" for number in range(200)], long, long, long).json()
    assert len(body["text"]) < 4000 and "host9 is ill\nand 190 more\n```" in body["text"]
    assert body["text"].count("the summary") == body["text"].count("the last output") == 3
    assert len(body["incidents"]) == 200 and body["why"].count(long) == 3


def test_a_name_stays_text_in_markup_and_in_variables():
    hostile = letter(["<!here>\n\0`\x1b[2J"])
    assert hostile.json()["text"] == r"ALERT on a:/srv/shop: &lt;!here&gt;\n\x00'\x1b[2J is ill"
    assert all(it.rstrip("\n").isprintable() for it in hostile.variables().values())


async def test_a_message_that_is_refused_for_its_size_goes_out_without_why(webhook):
    webhook.refuses_why = True
    assert await post(webhook.url) == posting.Result()
    assert [body["why"] for _, body, _ in webhook.calls] == ["because", None]


async def test_retry_after_is_obeyed_and_a_redirect_is_not(webhook):
    webhook.status, webhook.headers = 429, {"Retry-After": "7", "Location": webhook.url}
    assert await post(webhook.url) == posting.Result("the webhook answered with status 429", 7)
    webhook.status = 307
    assert (await post(webhook.url)).failure.endswith("307, and no redirect is followed")
    assert len(webhook.calls) == 2


async def test_a_webhook_that_is_silent_or_gone_fails_without_its_address(webhook):
    webhook.status = None
    assert (await post(webhook.url, 0.05)).failure == "the webhook did not answer in 0.05 s"
    gone = await post(f"http://127.0.0.1:{free_port()}/path-s3cret")
    assert gone.failure == "the webhook can't be reached: ConnectionRefusedError"
