"""The test's side of `dags/diary.py`."""

import psutil

from tests.e2e.airflow.dags import diary


class Steered:
    """A run with a folder of its own, through which its calls report and are steered."""

    def __init__(self, airflow, folder, dag_id, conf=None, **options):
        self.folder = folder
        self.run = airflow.api.trigger(dag_id, {"folder": str(folder), **(conf or {})}, **options)

    def notes(self, name):
        return diary.notes(self.folder, name)

    def held(self, count):
        """Wait until so many calls have come to a gate, and give their process ids by label."""
        self.run.wait_until(lambda: len(self.notes("held")) >= count, f"{count} calls to be held")
        return {label: int(pid) for label, pid in map(str.split, self.notes("held"))}

    def open(self, gate="gate"):
        (self.folder / gate).touch()

    def wait_for_exit(self, pid):
        self.run.wait_until(lambda: not is_running(pid), f"process {pid} to end", 30)

    def text(self, *task, **options):
        return "\n".join(self.run.log(*task, **options))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
