"""Where replicas are kept, as the config and the log write it. It holds no secret."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

SCHEME = "s3://"
STAGING, RECEIPTS, CLAIMS, REPLACED = "moves", "_receipts", "_claims", "_replaced"
"""Beside these, a store has a folder for each host. No host has one of these names."""

_PREFIX = re.compile(r"(?:[\w=@+-][\w.=@+-]*(?:/|\Z))*", re.ASCII)
_ENDPOINT = re.compile(
    r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?(?:/[\w~-][\w.~-]*)*", re.ASCII
)


class ReplicaError(Exception):
    """Its text is safe for the event log."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class S3(NamedTuple):
    bucket: str
    prefix: str
    region: str
    endpoint: str | None

    def __str__(self) -> str:
        endpoint = f"&endpoint={self.endpoint}" if self.endpoint else ""
        return f"{SCHEME}{self.bucket}/{self.prefix}?region={self.region}{endpoint}"

    def path(self, name: str) -> str:
        return f"{self.prefix}/{name}".lstrip("/")


def parse(url: str, environ: Mapping[str, str] | None = None) -> S3:
    """`environ` fills in what the URL leaves out. No `ValueError` quotes the URL."""
    environ = environ or {}
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError("write it as s3://bucket/prefix") from None
    if "@" in parts.netloc:
        raise ValueError(
            "keep keys out of the URL: set LITESTREAM_ACCESS_KEY_ID and "
            "LITESTREAM_SECRET_ACCESS_KEY"
        )
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", parts.netloc):
        raise ValueError("a bucket's name has 3 to 63 lower-case letters, digits, '.' or '-'")
    prefix = parts.path.strip("/")
    if len(prefix) > 512 or not _PREFIX.fullmatch(prefix) or parts.fragment:
        raise ValueError("make the prefix of at most 512 letters, digits and / . _ - = + @")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if options.keys() - {"endpoint", "region"}:
        raise ValueError("only `endpoint` and `region` may follow the '?'")

    def option(name: str, *variables: str) -> str | None:
        return options.get(name) or next(filter(None, map(environ.get, variables)), None)

    region = option("region", "AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
    if not re.fullmatch(r"[\w-]{1,64}", region, re.ASCII):
        raise ValueError('give a region such as "eu-west-1"')
    endpoint = option("endpoint", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    if endpoint and not _ENDPOINT.fullmatch(endpoint := endpoint.rstrip("/")):
        raise ValueError("give the endpoint as https://host, http://host:port or https://host/path")
    return S3(parts.netloc, prefix, region, endpoint)


def keys_in(environ: Mapping[str, str]) -> dict[str, str]:
    """The keys for S3, by the names that Litestream puts first. Empty if there are none."""
    names = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
    # Half a pair of its own is a mistake, and no reason to use the apps' keys.
    own = any(environ.get(f"LITESTREAM_{name}", "").strip() for name in names)
    family = "LITESTREAM" if own else "AWS"
    access, secret = (environ.get(f"{family}_{name}", "").strip() for name in names)
    if not (access and secret):
        return {}
    return {
        "AWS_ACCESS_KEY_ID": access,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_SESSION_TOKEN": "" if own else environ.get("AWS_SESSION_TOKEN", ""),
    }


NO_KEYS = (
    "a replica on S3 needs keys: set LITESTREAM_ACCESS_KEY_ID and LITESTREAM_SECRET_ACCESS_KEY "
    "for `durafold up`"
)
NO_OBSTORE = "a replica on S3 needs obstore: pip install 'durafold[s3]', then `durafold up`"
NO_LITESTREAM = (
    "a `replica` needs Litestream 0.5.10 or later on the PATH of `durafold up`: get it with "
    "`conda install -c conda-forge litestream`, or from https://litestream.io/install"
)


def without(keys: Mapping[str, str], text: str) -> str:
    """What another program said, made fit for the event log."""
    for value in sorted(filter(None, keys.values()), key=len, reverse=True):
        text = text.replace(value, "[key]")
    return " ".join(text.split())[:400]
