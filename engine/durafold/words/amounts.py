"""Numbers of things, and durations, in words."""


def counted(number: int, one: str, many: str = "") -> str:
    """As in "1 event" and "1,200 events". `many` is for a plural that is not `one` with an s."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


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


def span(seconds: float) -> str:
    """As `whole_span`, but with a fraction below a minute."""
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    return whole_span(seconds)
