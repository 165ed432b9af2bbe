from tests.support.dag_files import dag_file, rig, write  # noqa: F401
from tests.support.stores import cloud  # noqa: F401
