import os
import subprocess
import sys

import pytest

from faultline.telemetry import NO_TELEMETRY


def list_changed_variables(statement):
    """Returns the environment variables that `statement` sets in a process without the opt-outs."""
    script = (
        f"import os; before = dict(os.environ); {statement};"
        "print(*(name for name, value in os.environ.items() if before.get(name) != value))"
    )
    environment = {name: value for name, value in os.environ.items() if name not in NO_TELEMETRY}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return set(output.split())


def test_importing_faultline_sets_no_environment_variable():
    assert list_changed_variables("import faultline") == set()


@pytest.mark.parametrize(
    ("package", "expected"),
    [("registry", {"MLFLOW_DISABLE_TELEMETRY"}), ("cluster", set(NO_TELEMETRY))],
)
def test_packages_disable_telemetry_before_importing_their_library(package, expected):
    assert list_changed_variables(f"import faultline.{package}") >= expected
