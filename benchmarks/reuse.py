"""How long `plan` takes to find that all of a stage's calls can be reused, in a simulated bucket."""

import argparse
import os
import sys
import tempfile
import time

from benchmarks.report import report
from stagewise import Local
from tests.support.rig import Rig
from tests.support.simulators.cloud import Cloud


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small size, to see that it works")
    count = 1000 if parser.parse_args().quick else 100_000
    configs = {"config": [{"seed": n, "tags": {"a", "b"}} for n in range(count)]}

    def work(config):
        return config["seed"]

    with Cloud() as cloud, tempfile.TemporaryDirectory() as folder:
        cloud.storage.create_bucket("store")
        os.environ.update(cloud.airflow_env())
        rig = Rig(Local(store="gs://store", idle_timeout=2), folder)
        rig.plan(work, configs, reuse=True, batch_size=count // 4).start().wait(600).collect()
        began, requests = time.monotonic(), len(cloud.log)
        plan = rig.plan(work, configs, reuse=True).plan
        seconds, requests = time.monotonic() - began, len(cloud.log) - requests
        rig.close()
    figures = f"Planning {count:,} calls, {plan.reused:,} of them reusable: {seconds:.1f} s, {requests} store requests"
    return int(
        not report(
            figures,
            "30 s, and far fewer requests than calls",
            plan.reused == count and seconds < 30 and requests < count / 10,
        )
    )


if __name__ == "__main__":
    sys.exit(main())
