"""A program that posts one message to a webhook. It is given its `Post` on standard input.

It prints its `Result`, in which there is nothing of the address, the headers or the reply's body.
"""

import sys
from typing import Any

import msgspec
import trio

_LONGEST_RETRY_AFTER = 3600
_REFUSALS_OF_THE_BODY = (400, 413, 422)


class Post(msgspec.Struct):
    url: str
    headers: dict[str, str]
    timeout: float
    bodies: list[dict[str, Any]]
    """Each is tried if the receiver refuses the one before, as for its length."""


class Result(msgspec.Struct):
    failure: str | None = None
    retry_after: int = 0


async def send(post: Post) -> Result:
    import httpx  # The owner imports this module for the types above.

    from durafold.os import http, sockets

    try:
        client = http.client(post.url, post.headers)
    except http.BAD_SETTINGS:
        return Result("the webhook's address, a proxy variable or SSL_CERT_FILE can't be used")
    try:
        with trio.fail_after(post.timeout):
            for body in post.bodies:
                async with client.stream("POST", post.url, json=body) as reply:
                    if reply.status_code not in _REFUSALS_OF_THE_BODY:
                        break
    except trio.TooSlowError:
        return Result(f"the webhook did not answer in {post.timeout:g} s")
    except (httpx.HTTPError, OSError, UnicodeError) as error:
        return Result(f"the webhook can't be reached: {type(sockets.root_cause(error)).__name__}")
    if reply.is_success:
        return Result()
    wait = reply.headers.get("Retry-After", "")
    seconds = int(wait) if wait.isascii() and wait.isdecimal() and len(wait) < 10 else 0
    hint = ", and no redirect is followed" if reply.is_redirect else ""
    failure = f"the webhook answered with status {reply.status_code}{hint}"
    return Result(failure, min(seconds, _LONGEST_RETRY_AFTER))


if __name__ == "__main__":
    result = trio.run(send, msgspec.json.decode(sys.stdin.buffer.read(), type=Post))
    sys.stdout.buffer.write(msgspec.json.encode(result))
