"""Keeps a password out of an error that quotes an argument, such as a URL in the wrong place."""

import re
from collections.abc import Iterable

_PASSWORD = re.compile(r"://[^:@]*(:.+@)|(password=[^&]+)", re.DOTALL)


def without_passwords(message: str, arguments: Iterable[str]) -> str:
    for argument in arguments:
        for in_userinfo, as_parameter in _PASSWORD.findall(argument):
            secret, mask = (in_userinfo, ":***@") if in_userinfo else (as_parameter, "password=***")
            for spelling in secret, repr(secret)[1:-1]:
                message = message.replace(spelling, mask)
    return message
