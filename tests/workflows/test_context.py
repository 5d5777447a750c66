import re

from faultline.errors import FaultlineError
from faultline.workflows.context import show_progress
from tests.helpers import make_context


def test_progress_without_a_terminal_is_logged_when_work_starts_and_ends(capsys):
    with show_progress("Scoring", 0) as advance:
        assert not capsys.readouterr().err
        advance(0, total=2000)
        assert capsys.readouterr().err.startswith("Scoring: 0 of 2,000")
        for _ in range(2000):
            advance(1)
    *_, last_line = lines = capsys.readouterr().err.splitlines()
    assert len(lines) < 10 and re.fullmatch(r"Scoring: 2,000 of 2,000 \(\d+ s\)", last_line)


def test_a_failing_job_in_this_process_stops_no_other(tmp_path):
    jobs = make_context(tmp_path).run_jobs(
        lambda divisor, runtime: 6 // divisor, {"a": 0, "b": 2}, [], in_process=True
    )
    results = dict(jobs)
    assert isinstance(results["a"], FaultlineError) and results["b"] == 3
