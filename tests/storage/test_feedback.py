import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from faultline import filesystem
from faultline.errors import FaultlineError, UsageError
from faultline.storage.feedback import Feedback, MarkConflictError
from faultline.storage.home import Home
from tests.helpers import write_file


@pytest.fixture
def feedback(tmp_path):
    return Feedback(Home(str(tmp_path)), "washer")


def test_format_2_sample_opens():
    feedback = Feedback(Home(str(Path(__file__).parent / "format_2")), "washer")
    (mark,) = feedback.get_marks().values()
    assert (mark.label, mark.who, mark.note) == ("defective", "night shift", "customer return")
    assert (mark.defect_type, mark.box) == ("foreign body", (0.25, 0.3, 0.5, 0.625))
    assert Path(feedback.get_image_uri(mark.content)).is_file()


@pytest.mark.parametrize(
    ("label", "details", "expected_message"),
    [
        ("good", {"defect_type": "crack"}, "require the label 'defective'"),
        ("defective", {"defect_type": " Good"}, "must not be 'good'"),
        ("defective", {"defect_type": "x" * 101}, "1 to 100 characters"),
        ("defective", {"box": (0.5, 0, 0.5, 1)}, "left < right"),
        ("defective", {"box": (0, 0, 1, float("nan"))}, "bottom <= 1"),
    ],
)
def test_invalid_type_or_box_is_refused(feedback, label, details, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        feedback.add_mark(b"image", label, "day shift", **details)
    assert feedback.get_marks() == {}


def test_only_one_of_concurrent_marks_is_stored(feedback):
    def try_mark(who):
        try:
            return feedback.add_mark(b"image", "good", who, expected_when="")
        except MarkConflictError:
            return None

    with ThreadPoolExecutor(8) as pool:
        (stored,) = filter(None, pool.map(try_mark, "abcdefgh"))
    assert feedback.get_marks() == {stored.content: stored}


def test_undo_conflicts_with_a_later_mark_by_another_process(feedback, tmp_path):
    first = feedback.add_mark(b"image", "good", "day shift")
    script = (
        "from faultline.storage.feedback import Feedback, Home;"
        f"Feedback(Home({str(tmp_path)!r}), 'washer').add_mark(b'image', 'defective', 'night')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(MarkConflictError, match="night has marked this image defective"):
        feedback.undo_mark(first.content, "day shift", expected_when=first.when)
    assert feedback.get_mark(first.content).who == "night"


def test_unchanged_log_is_neither_listed_nor_read_again(feedback, tmp_path, monkeypatch):
    for index in range(5):
        feedback.add_mark(bytes([index]), "good", "day shift")
    accessed_uris = []
    for name in ("read_bytes", "list_directory"):
        original = getattr(filesystem, name)
        monkeypatch.setattr(
            filesystem, name, lambda uri, call=original: accessed_uris.append(uri) or call(uri)
        )
    feedback.add_mark(b"another", "defective", "day shift")
    assert len(Feedback(Home(str(tmp_path)), "washer").get_marks()) == 6
    assert set(accessed_uris) == {f"{tmp_path}/feedback/washer/revision"}


def test_new_mark_follows_an_entry_from_a_clock_that_is_ahead(feedback, tmp_path):
    first = feedback.add_mark(b"image", "good", "day shift")
    entry = {"format": 1, "content": first.content, "label": "good", "who": "fast clock"}
    entry["when"] = "2999-01-01T00:00:00.000000+00:00"
    directory = tmp_path / "feedback/washer"
    write_file(directory / "log/299901010000000000000000-0.json", json.dumps(entry).encode())
    (directory / "revision").unlink()
    newest = feedback.add_mark(b"image", "defective", "day shift")
    (directory / "revision").unlink()
    assert feedback.get_mark(first.content) == newest


def test_damaged_entry_is_named(feedback, tmp_path):
    write_file(tmp_path / "feedback/washer/log/1.json", b"{")
    with pytest.raises(FaultlineError, match=r"log/1\.json is not a valid mark"):
        feedback.get_marks()
