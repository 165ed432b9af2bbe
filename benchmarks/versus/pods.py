"""Pods of `sleep 3` on a real cluster: a stage beside KubernetesPodOperator."""

from contextlib import contextmanager

from benchmarks.versus.measure import Row
from tests.support.cluster import IMAGE, Lab

STAGE = """
from airflow.sdk import DAG
from stagewise import stage

with DAG("staged_{pods}"):
    sleep = stage(["sleep", "{{seconds}}"], task_id="sleep", on="pods", workers={at_once}, cpu=0.1)
    sleep.expand(seconds=[3] * {pods})
"""
OPERATOR = """
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG

with DAG("{mode}_{pods}", max_active_tasks=32):
    KubernetesPodOperator.partial(
        task_id="sleep", kubernetes_conn_id="operator", namespace={namespace!r}, image={image!r}, cmds=["sleep"],
        node_selector={nodes!r}, deferrable={mode!r} == "deferrable", max_active_tis_per_dagrun={at_once},
        startup_check_interval_seconds=1, durable=False, retries=2, retry_delay=0,
    ).expand(arguments=[["3"]] * {pods})
"""
MODES = ("blocking", "deferrable")


def operator_connection(lab: Lab) -> str:
    """The operator needs more rights than a stage does."""
    lab.create({"kind": "ServiceAccount", "metadata": lab.named("operator")})
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": lab.named("operator"),
    }
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"}
    lab.create(
        {**binding, "roleRef": role, "subjects": [{"kind": "ServiceAccount", **lab.named("operator")}]}
    )
    return lab.connection("operator")


def fetch_image(lab: Lab) -> None:
    """So that whichever runs first does not pay for it."""
    template = lab.template(container={"image": IMAGE, "command": ["true"]}, restartPolicy="Never")
    lab.create(
        {"kind": "Pod", "metadata": {**lab.named("warm"), "labels": {"stagewise/warm": "up"}}, **template}
    )
    lab.wait_for_success(warm="up")


@contextmanager
def operator_preloaded(bench):
    """The scheduler imports the operator once for all the tasks that it forks, as it does stagewise."""

    def restart():
        bench.airflow.kill("scheduler")
        bench.airflow.start("scheduler")
        bench.warm_up()

    plugin = bench.airflow.home / "plugins" / "preload_operator.py"
    plugin.parent.mkdir(exist_ok=True)
    plugin.write_text("import airflow.providers.cncf.kubernetes.operators.pod")
    restart()
    yield
    plugin.unlink()
    restart()


def compare(bench, pods, at_once, modes, cpu_target, wall_target, also_preloaded=False):
    """The operator's cheaper mode, and the row."""
    lab = bench.lab
    facts = {
        "pods": pods,
        "at_once": at_once,
        "namespace": lab.namespace,
        "image": IMAGE,
        "nodes": lab.group("main"),
    }
    ours = bench.cost(bench.deploy(f"staged_{pods}", STAGE.format(**facts)))
    costs = {
        mode: bench.cost(bench.deploy(f"{mode}_{pods}", OPERATOR.format(mode=mode, **facts)))
        for mode in modes
    }
    cheaper = min(costs, key=lambda mode: costs[mode].cpu)
    cpu, wall = ours.cpu / costs[cheaper].cpu, ours.wall / costs[cheaper].wall
    if also_preloaded:
        with operator_preloaded(bench):
            costs[f"{cheaper} and preloaded"] = bench.cost(f"{cheaper}_{pods}")

    def figures(cost):
        return f"{cost.cpu / pods:.2f} CPU-s a pod, {cost.wall:.0f} s"

    return cheaper, Row(
        f"{pods} pods of `sleep 3`, {at_once} at once",
        f"{figures(ours)}: {cpu:.2f} and {wall:.2f} of the operator's",
        "`KubernetesPodOperator`, " + "; ".join(f"{mode}: {figures(cost)}" for mode, cost in costs.items()),
        f"{cpu_target:.2f} and {wall_target:.2f}",
        cpu <= cpu_target and wall <= wall_target,
        f"Airflow's CPU for each of {pods} pods (s)",
        {"stagewise": ours.cpu / pods, "KubernetesPodOperator": costs[cheaper].cpu / pods},
    )


def pods(bench):
    node = bench.lab.add_node("main")
    fetch_image(bench.lab)
    bench.airflow.api.set_connection("pods", "stagewise", bench.lab.kubernetes().to_json())
    few, many = (2, 3) if bench.quick else (40, 200)
    compare(bench, 1, 1, MODES, 1, 1)  # So that nobody pays for the first use of a new Airflow.
    cheaper, row = compare(bench, few, 8, MODES, 1 / 3, 0.75, also_preloaded=True)
    row.bars = {}
    yield row
    yield compare(bench, many, 20, [cheaper], 0.25, 0.7)[1]
    bench.lab.remove_node(node)
