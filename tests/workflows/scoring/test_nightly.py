import os
import subprocess
from datetime import UTC, datetime

import pytest

from faultline.errors import NotFoundError
from faultline.images.decode import to_jpeg
from faultline.reporting.report import write_report
from faultline.workflows.scoring.nightly import run_nightly_scoring
from tests.helpers import build_command, make_context, make_image, make_jpeg, run_cli, write_file
from tests.webhook import run_webhook

PATTERN = "archive.pattern={category}/{camera}/{date}"


@pytest.fixture
def webhook():
    with run_webhook() as webhook:
        yield webhook


@pytest.fixture
def run_night(home, tmp_path, webhook):
    def run_night():
        context = make_context(home, PATTERN, f"notify.webhook={webhook.url}")
        return run_nightly_scoring(context, f"{tmp_path}/archive", f"{tmp_path}/out")

    return run_night


def write_day(root, day, count, gain):
    """Images taken one minute apart, from 06:00 UTC."""
    for n in range(count):
        pixels = (make_image(seed=f"train{n}") * gain).astype("uint8")
        path = write_file(root / f"archive/washer/top/2026-03-{day:02}/{n}.jpg", to_jpeg(pixels))
        os.utime(path, (datetime(2026, 3, day, 6, n, tzinfo=UTC).timestamp(),) * 2)


def test_drift_spans_nights_and_is_sent_once_with_its_onset(run_night, webhook, home, tmp_path):
    write_day(tmp_path, 1, 4, gain=1)
    write_day(tmp_path, 2, 11, gain=0.6)
    assert [drift.state for drift in run_night().drift] == ["too few images"]
    write_day(tmp_path, 3, 11, gain=0.6)
    (drift,) = run_night().drift
    assert (drift.state, drift.onset) == ("camera changed", datetime(2026, 3, 2, 6, tzinfo=UTC))
    assert write_report(f"{tmp_path}/out", f"{tmp_path}/report.html") == [drift]

    summary = run_cli(
        *(home, "score", tmp_path / "archive", "--out", tmp_path / "out", "--fail-on-drift"),
        *(f"--set={PATTERN}", f"--set=notify.webhook={webhook.url}"),
        status=1,
    )
    assert (summary["already_done"], summary["failure"]) == (26, None)
    (event,) = webhook.events
    assert (event["event"], event["details"]["camera"]) == ("drift", "top")
    assert datetime.fromisoformat(event["onset"]) == drift.onset


def test_a_failure_is_sent_once_and_survives_a_dead_webhook(run_night, webhook, tmp_path):
    webhook.failures += [503] * 3
    with pytest.raises(NotFoundError):
        run_night()
    recovery_time = datetime.now(UTC)
    (tmp_path / "archive").mkdir()
    assert not webhook.events and run_night().summary.failure
    (event,) = webhook.events
    assert event["event"] == "scoring_failed" and "does not exist" in event["text"]
    assert datetime.fromisoformat(event["onset"]) < recovery_time

    write_day(tmp_path, 1, 1, gain=1)
    assert run_night().summary.failure is None
    write_file(tmp_path / "archive/washer/top/2026-03-02/empty.jpg", b"")
    assert run_night().summary.failure
    assert ["empty.jpg" in event["text"] for event in webhook.events] == [False, True]


def test_scoring_one_file_prints_its_score_and_regions(home, tmp_path):
    image = write_file(tmp_path / "part.jpg", make_jpeg(defect="foreign body"))
    arguments = "score", image, "--out", tmp_path / "out", "--category", "washer"
    inspection = run_cli(home, *arguments)["inspection"]
    stdout = subprocess.check_output(
        build_command(*arguments), env=os.environ | {"FAULTLINE_HOME": str(home)}, text=True
    )
    assert f"reject, score {inspection['score']:.2f}" in stdout
    assert str(inspection["regions"][0]["area"]) in stdout
