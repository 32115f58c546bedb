"""What a start file may choose for its process, and whether the config allows it."""

import fnmatch
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from durafold import Refused, replace
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.containment.config import DEFAULT_TIER
from durafold.supervisor.job.config import JobsConfig
from durafold.supervisor.output import config as output_config
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Policy

_STREAMS = ("stdout_key", "stderr_key")
KEYS: Mapping[str, Callable[[Any], Any]] = {
    "stop_timeout": values.bound,
    "tier": str,
    "user": str,
    **{key: output_config.PROCESS[key] for key in _STREAMS},
}


class Launch(NamedTuple):
    spec: Spec
    policy: Policy
    keys: tuple[str | None, str | None]
    """Of stdout and stderr. None is the config's."""


def apply(config: JobsConfig, spec: Spec, written: Mapping[str, Any], file: str) -> Launch:
    """Raises `Mistake` for a value that is unsound, and `Refused` for one that is not allowed."""

    def require(allowed: bool, key: str, fix: str) -> None:
        if key in written and not allowed:
            asked = f"{key} {json.dumps(written[key])[:140]}"
            raise Refused("not_allowed", f"{file} asks for the {asked}: to allow it, {fix}")

    own = {}
    for key, value in written.items():
        try:
            own[key] = KEYS[key](value)
        except Mistake as mistake:
            raise Mistake(f"{key}: {mistake}") from None
    out, err = (own.get(key) for key in _STREAMS)
    if out and out == err:
        raise Mistake("give stdout_key and stderr_key different values")
    usual, longest = Policy().stop_timeout, config.max_stop_timeout
    timeout = own.get("stop_timeout", usual)
    is_short = longest is None or (timeout is not None and timeout <= longest)
    require(is_short, "stop_timeout", f"raise jobs.max_stop_timeout from {longest or 0:.10g} s")
    tier, user = own.get("tier", DEFAULT_TIER), own.get("user")
    require(tier == DEFAULT_TIER or tier in config.tiers, "tier", "add it to jobs.tiers")
    require(user in config.users, "user", "add it to jobs.users")
    for key in _STREAMS:
        matches = (fnmatch.fnmatchcase(own.get(key, ""), it) for it in config.stream_keys)
        require(any(matches), key, "add a pattern for it to jobs.stream_keys")
    return Launch(
        replace(spec, user=user, limits=config.tiers.get(tier)),
        Policy(restart="never", stop_timeout=timeout if is_short else longest),
        (out, err),
    )
