import os
import subprocess

from faultline.datasets.synthetic import generate_demo_dataset
from tests.helpers import FLAGS, build_command, read_result_rows


def test_the_demo_trains_scores_and_reports(tmp_path):
    generate_demo_dataset(f"{tmp_path}/demo/plant", good_count=12)  # the demo then keeps this set
    process = subprocess.run(
        build_command("demo", *FLAGS, "--set=runtime.engine=torch", "--set=views.tokens=64"),
        env=os.environ | {"FAULTLINE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert "nanobind" not in process.stderr and "Traceback" not in process.stderr
    assert f"{tmp_path}/demo/report.html" in process.stdout
    assert "demo-fabric" in (tmp_path / "demo/report.html").read_text()
    rows = read_result_rows(tmp_path / "demo/results")
    assert len(rows) == 120 and {"pass", "reject"} <= {row["verdict"] for row in rows}
    assert any(row["defect_type"] for row in rows)
