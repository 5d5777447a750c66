"""Runs train and score on two nodes, and kills one in each. The outcomes go to outcomes.json."""

import json
import os
import sys
import threading
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from faultline.cluster.ray_train import run_training_jobs
from faultline.config import ClusterSettings
from faultline.errors import FaultlineError, UsageError
from faultline.models.runtime import Runtime
from faultline.workflows.scoring.pipeline import score_archive
from faultline.workflows.scoring.worker import Scorer
from faultline.workflows.training.pipeline import train_categories
from tests.helpers import make_context
from tests.services import wait_until

data, archive, work = map(Path, sys.argv[1:])
home, outcomes = work / "home", {}
cluster = Cluster(
    initialize_head=True,
    head_node_args={"num_cpus": 1, "include_dashboard": False, "object_store_memory": 10**8},
)


def start_failing_node(condition):
    node = cluster.add_node(num_cpus=1, object_store_memory=10**8)
    cluster.wait_for_nodes()
    kill_thread = threading.Thread(
        target=lambda: (
            wait_until(condition, 300) and cluster.remove_node(node, allow_graceful=False)
        )
    )
    kill_thread.start()
    return kill_thread


class CrashingScorer(Scorer):
    def __call__(self, items):
        if any("poison" in item.file.uri for item in items):
            os._exit(1)
        return super().__call__(items)


def fit_or_crash(job, runtime):
    return os._exit(1) if job == "crash" else job


kill_thread = start_failing_node(lambda: len(list(home.glob("models/*/*/checkpoints"))) == 2)
ray.init(cluster.address, log_to_driver=False)
try:
    train_categories(make_context(home), str(data))
except UsageError as error:
    outcomes["local storage"] = str(error)
settings = "cluster.shared_disk=true", "archive.local_up_to=0"
outcomes["trained"] = [
    result.alias for result in train_categories(make_context(home, *settings), str(data)).categories
]
kill_thread.join()

kill_thread = start_failing_node(lambda: len(list(work.glob("out/_overlays/*/*.jpg"))) > 5)
outcomes["scored"] = score_archive(
    make_context(home, *settings), str(archive), str(work / "out"), scorer=CrashingScorer
).scored
kill_thread.join()

results = run_training_jobs(
    fit_or_crash, {"a": "crash", "b": "succeed"}, ClusterSettings(), Runtime()
)
outcomes["fits"] = {name: isinstance(result, FaultlineError) for name, result in results}

os.environ["RAY_ADDRESS"] = cluster.address  # such a cluster may still grow, so a pool waits
gpu_pool = ClusterSettings(trainers=2, gpus_per_trainer=0.5, start_timeout_seconds=6)
outcomes["timeouts"] = {
    name: str(result)
    for name, result in run_training_jobs(fit_or_crash, {"a": "", "b": ""}, gpu_pool, Runtime())
}
(work / "outcomes.json").write_text(json.dumps(outcomes))
ray.shutdown()
