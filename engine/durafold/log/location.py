"""Tells a folder from a URL, and keeps a URL's password out of everything that is shown."""

import math
import os
import re

from durafold.core.errors import UsageError
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder

Location = str | os.PathLike[str]

SCHEMA = "durafold"
LEASE_SECONDS = 5.0
_LEASES = (0.5, 3600.0)

_SCHEMES = ("postgresql", "postgres")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_KEYWORDS = (
    r"(pg)?(host(addr)?|port|dbname|database|user(name)?|password|passfile|service|options|ssl\w*)"
    r"|server(name)?|data\ source|user\ id|uid|pwd|driver|dsn|provider|target_session_attrs"
    r"|application_name|connect_timeout|client_encoding|channel_binding|gss\w+|keepalives\w*"
)
_MISTAKEN = re.compile(
    rf"""
    (^|/)postgres(ql)?(\+\w+)?:/            # It went through pathlib.
    | \spassword\s*=
    | ^(?!\.{{0,2}}/)(
        \W*(jdbc:)?(postgres(ql)?|pgsql)(:|//.*@)  # Its scheme is mistyped,
        | [^/:]*:[^/]*@ | [^/]*:[56]432(/|$)       # or missing.
        | ([^/]*[\s;:'"])?({_KEYWORDS})\s*=        # The keywords of libpq, .NET, ODBC or PDO,
          (?![\w.-]+/[^\s;]*$)                     # but not a path such as host=a/log.
        | [^/]*=[^/]*[\s;]\w+\s*=
        | \$(\w+|[{{(]\w+[)}}])$                   # A variable that nothing has expanded.
    )""",
    re.IGNORECASE | re.VERBOSE,
)
"""Taken for a folder, these would quietly make a log of their own."""
_ASTRAY = re.compile(r"password\s*=|^[^/]*//[^/@]*%3A[^/]*@", re.IGNORECASE)
_SCHEMA_NAME = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")
_HARMLESS = ("host", "hostaddr", "port", "dbname", "user", "service", "schema")


class Address:
    """Where in which PostgreSQL database a log is. It prints without its password."""

    def __init__(self, url: str) -> None:
        from urllib.parse import unquote  # Slow to import, and most logs are folders.

        scheme, _, rest = url.partition("://")
        credentials, _, rest = rest.rpartition("@")
        if "/" in credentials or "@" in credentials or "?" in credentials:
            # libpq would take a part of the password for a host, and name it in its error.
            raise UsageError(
                "this PostgreSQL URL is ambiguous: in a user name, a password or a parameter, "
                "write @ as %40, / as %2F and ? as %3F"
            )
        place, _, query = rest.partition("?")
        if not all(re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", it) for it in _hosts(place)):
            raise UsageError("the port in this PostgreSQL URL is not a number")
        self.schema, self.lease = SCHEMA, LEASE_SECONDS
        theirs, public = [], []
        for parameter in filter(None, query.split("&")):
            name, _, value = map(unquote, parameter.partition("="))
            if name == "schema":
                self.schema = _check_schema(value)
            elif name == "lease":
                self.lease = _check_lease(value)
            else:
                theirs.append(parameter)
            if name in _HARMLESS:
                public.append(parameter)
        self._conninfo = _url(scheme, credentials, place, theirs)
        self._shown = _url(scheme, credentials.partition(":")[0], place, public)
        if _ASTRAY.search(self._shown) or _ASTRAY.search(unquote(self._shown)):
            raise UsageError(
                "the password in this PostgreSQL URL is out of place: write "
                "postgresql://USER:PASSWORD@HOST/DATABASE, or add ?password=... with & between "
                "parameters"
            )
        if not self._shown.isprintable():
            raise UsageError("this PostgreSQL URL has a line break or another control character")

    def conninfo(self) -> str:
        """For libpq alone."""
        return self._conninfo

    def __repr__(self) -> str:
        return self._shown


def _hosts(place: str) -> list[str]:
    return place.partition("/")[0].split(",")


def _url(scheme: str, credentials: str, place: str, parameters: list[str]) -> str:
    query = "?" + "&".join(parameters) if parameters else ""
    return f"{scheme}://{credentials}{'@' if credentials else ''}{place}{query}"


def _check_schema(name: str) -> str:
    if not _SCHEMA_NAME.fullmatch(name):
        raise UsageError(
            "the schema in a PostgreSQL URL must be 1 to 63 lower-case letters, digits or '_', "
            "and start with neither a digit nor pg_"
        )
    return name


def _check_lease(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not _LEASES[0] <= seconds <= _LEASES[1]:
        raise UsageError(
            f"the lease in a PostgreSQL URL must be {_LEASES[0]:g} to {_LEASES[1]:g} seconds"
        )
    return seconds


def find(location: Location, disk: Disk | None = None) -> Folder | Address:
    """No error repeats what it was given, since a mistyped URL holds a password too."""
    text = os.fspath(location) if isinstance(location, (str, os.PathLike)) else location
    if not isinstance(text, str):
        raise UsageError(
            f"a log's location must be the path of a folder or a URL, not {type(text).__name__}"
        )
    if not text or "\0" in text:
        problem = "has a NUL character" if text else "is empty"
        raise UsageError(f"a log's location must be the path of a folder or a URL: this {problem}")
    if "://" in text:
        scheme = _SCHEME.match(text)
        if scheme and scheme[1] in _SCHEMES:
            return Address(text)
        which = f"{scheme[0]} URLs" if scheme else "such a URL"
        raise UsageError(f"there is no store for {which}: give a folder, or a postgresql:// URL")
    if _MISTAKEN.search(text):
        raise UsageError(
            "this location looks like a connection string: give a PostgreSQL database as a str "
            "that starts with postgresql://, and a folder of such a name by its absolute path"
        )
    return Folder(disk or Disk(), os.path.abspath(text))


def is_url(location: Location) -> bool:
    return isinstance(find(location), Address)


def shown(location: Location) -> str:
    """For a message or a page: a folder as it was given, a URL without its secrets."""
    place = find(location)
    return repr(place) if isinstance(place, Address) else os.fspath(location)
