from tests.support.fronts import front, location  # noqa: F401
