"""Numbers of things in words."""


def counted(number: int, one: str, many: str = "") -> str:
    """As in "1 event" and "1,200 events". `many` is for a plural that is not `one` with an s."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"
