from stagewise import GKE
from stagewise.backends.kubernetes.cluster.facts import Cluster
from stagewise.backends.kubernetes.pod.manifest import build_pod
from stagewise.engine.driver import Launch
from stagewise_worker.protocol.documents import Job, Plan
from stagewise_worker.protocol.layout import AttemptRef, PlanFolder

ARGUMENTS = {
    "project": "acme",
    "location": "eu",
    "cluster": "batch",
    "image": "acme/train:7",
    "store": "gs://acme",
}


def pod(backend=None, *, cluster=None, plan=None, losses=0, memory=None, **job):
    """The manifest for a task. `backend` and `plan` hold arguments."""
    facts = {"installation": "home", "dag_id": "dag", "run_id": "run", "stage": "fit", **(plan or {})}
    launch = Launch(
        AttemptRef(PlanFolder("v1/runs/a/b/c/d/1-0123456789abcdef"), 999, 1),
        Plan(**facts, created=0, job="job", calls=1000, batch_size=1),
        Job("code", "print", "worker.zip", {}, **job),
        memory,
        0,
        losses,
        started=False,
        stopping=False,
    )
    return build_pod(GKE(**ARGUMENTS | (backend or {})), cluster or Cluster("default"), launch)
