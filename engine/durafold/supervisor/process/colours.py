"""The variables that make programs write colours into a pipe, for a terminal that follows them."""

from collections.abc import Mapping

SWITCH = "DURAFOLD_FORCE_COLOR"
"""A plain `up` on a terminal sets it for a supervisor that it begins."""

_FORCING = {
    "FORCE_COLOR": "1",
    "CLICOLOR_FORCE": "1",
    "PY_COLORS": "1",
    "UVICORN_USE_COLORS": "1",
    "CARGO_TERM_COLOR": "always",
    "RUST_LOG_STYLE": "always",
    "SPRING_OUTPUT_ANSI_ENABLED": "always",
    "DOTNET_SYSTEM_CONSOLE_ALLOW_ANSI_COLOR_REDIRECTION": "1",
}


def with_colours(variables: Mapping[str, str], is_shown: bool) -> dict[str, str]:
    """`is_shown` is whether its output is for people. What the process says of colours holds."""
    own = {name: value for name, value in variables.items() if name != SWITCH}
    is_refused = own.get("NO_COLOR") or own.get("FORCE_COLOR") in ("0", "false")
    return _FORCING | own if is_shown and variables.get(SWITCH) == "1" and not is_refused else own
