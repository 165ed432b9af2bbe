"""Work on VMs mostly waits for the store's pace, so tests that need nothing of each other run at once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tests.support.rig import Rig


class Stories(dict):
    """A decorator that collects functions by name."""

    def __call__(self, function):
        self[function.__name__] = function
        return function


@contextmanager
def together(request, project, stories, at_once):
    """Start each selected `story(project, rig)` with a rig of its own. Gives futures by name."""
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    folder = request.getfixturevalue("tmp_path_factory").mktemp("dags")

    def tell(name):
        with closing(Rig(project.backend(), folder)) as rig:
            stories[name](project, rig)

    with ThreadPoolExecutor(at_once) as pool:
        yield {name: pool.submit(tell, name) for name in chosen}
