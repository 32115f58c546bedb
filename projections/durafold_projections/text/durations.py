"""Durations in words."""


def whole_span(seconds: float) -> str:
    """To the second, and in two units at most."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour}h"
    if hours:
        return f"{hour}h{minute}m"
    return f"{minute}m{second}s" if minute else f"{second}s"
