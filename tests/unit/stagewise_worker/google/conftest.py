from tests.support.stores import cloud, store  # noqa: F401
