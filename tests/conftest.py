import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import faultline
from faultline import filesystem
from faultline.models.backbone import resolve_backbone
from faultline.recipe import BackboneSettings
from faultline.telemetry import NO_TELEMETRY
from tests import helpers, services

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests touch only what they start themselves, whatever the developer's shell points at.
for name in list(os.environ):
    if name.startswith(("AWS_", "RAY_ADDRESS", "MLFLOW_TRACKING", "FAULTLINE_")):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Two workers share two cores, where OpenMP's spinning threads would only slow each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.update(NO_TELEMETRY)  # tests import MLflow, Ray and timm directly


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the two workers end together."""
    slowest = [
        "training/test_pipeline.py",
        "cluster/test_faults.py",
        "serving/test_api.py",
        "scoring/test_pipeline.py",
        "promotion/test_promote.py",
    ]

    def get_rank(item):
        name = f"{item.path.parent.name}/{item.path.name}"
        return [*slowest, name].index(name)

    items.sort(key=get_rank)


@pytest.fixture(scope="session")
def washer():
    return faultline.fit(
        [helpers.make_image("washer", f"train{n}") for n in range(40)], **helpers.SMALL_RECIPE
    )


@pytest.fixture(scope="session")
def trained_root(tmp_path_factory, worker_id):
    """Two categories, trained once by the real command. Tests that change it take `home`."""
    base = tmp_path_factory.getbasetemp()
    root = (base if worker_id == "master" else base.parent) / "trained"  # one for all workers
    with FileLock(f"{root}.lock"):
        if (summary := filesystem.read_json(f"{root}/summary.json")) is None:
            helpers.generate_dataset(root / "data")
            helpers.write_file(
                root / "data/washer/train/good/cut short.jpg", helpers.make_jpeg()[:2000]
            )
            resolve_backbone(BackboneSettings())  # downloads it while there is a network
            summary = helpers.run_cli(
                root / "home",
                "train",
                root / "data",
                *helpers.FLAGS,
                prefix=get_strace_prefix(root),
            )
            filesystem.write_json(f"{root}/summary.json", summary)
    return SimpleNamespace(root=root, data=root / "data", home=root / "home", summary=summary)


def get_strace_prefix(root):
    """Runs a command as a new user would, with its network calls written to `root`/trace.

    It gets a network that has only loopback, so that nothing gets out even if it tries.
    """
    if not shutil.which("strace") or subprocess.run("unshare -rn true", shell=True).returncode:
        return []
    (root / "user").mkdir(exist_ok=True)
    cache = filesystem.get_node_cache_directory().parent
    return [
        *services.LOOPBACK_ONLY_PREFIX,
        *("strace", "-f", "--seccomp-bpf", "--trace=connect,sendto,bind,listen", f"-o{root}/trace"),
        *("env", *(f"--unset={name}" for name in ("CI", *NO_TELEMETRY))),
        f"HOME={root}/user",
        f"XDG_CACHE_HOME={cache}",
    ]


@pytest.fixture
def home(trained_root, tmp_path):
    return shutil.copytree(trained_root.home, tmp_path / "home")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    helpers.require_program("weed")
    with (
        services.S3(tmp_path_factory.mktemp("s3")) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="session")
def tracking(tmp_path_factory):
    with services.Tracking(tmp_path_factory.mktemp("mlflow")) as server:
        yield server
