from pathlib import Path

import numpy as np

from faultline.images.exposure import Exposure
from faultline.models.encoder import EncodedImage
from faultline.recipe import DecisionSettings
from faultline.storage import holdout
from faultline.storage.feature_cache import FeatureCache
from faultline.storage.feedback import Feedback
from faultline.storage.home import Home
from faultline.storage.tuning import Tuning
from tests.helpers import write_file


def test_the_cache_merges_its_index_and_detects_corruption(tmp_path):
    cache = FeatureCache(str(tmp_path))
    for n in range(20):
        cache.append_index(
            cache.write_shard({f"d{n}": EncodedImage(np.full((1, 2, 2, 4), n), Exposure(0, 0, 0))})
        )
    write_file(tmp_path / "index/0.json", b"{broken")
    entries = cache.load_index()
    assert (
        len(list(tmp_path.glob("index/*"))) == 1 and cache.read_features(entries["d7"]).max() == 7
    )
    corrupted, truncated = (
        Path(tmp_path, "shards", entries[digest].shard) for digest in ("d1", "d2")
    )
    corrupted.write_bytes(corrupted.read_bytes()[:-1] + b"\1")
    truncated.write_bytes(b"")
    assert cache.read_features(entries["d1"]) is None and set(entries) - set(
        cache.load_index()
    ) == {"d2"}


def test_the_holdout_persists_and_grows_from_unseen_images(tmp_path):
    home = Home(str(tmp_path / "home"))
    uris = {f"{n:03}": write_file(tmp_path / f"{n}", bytes([n])) for n in range(60)}
    initial_images = dict(list(uris.items())[:40])

    def update_holdout(digests, trained_digests):
        current = holdout.list_holdout(home, "a").keys()
        selected = holdout.select_holdout(digests, current, trained_digests, 0.1)
        holdout.save_holdout(home, "a", {digest: uris[digest] for digest in selected}, set())
        return set(holdout.list_holdout(home, "a"))

    first = update_holdout(initial_images, set())
    second = update_holdout(uris, initial_images.keys() - first)
    assert (
        (len(first), len(second)) == (4, 6)
        and first < second
        and not (second - first) & initial_images.keys()
    )


def test_undo_restores_the_previous_mark(tmp_path):
    feedback = Feedback(Home(str(tmp_path)), "../escape")
    first = feedback.add_mark(b"image", "good", "day shift")
    feedback.add_mark(b"image", "defective", "night shift")
    assert list(feedback.list_marked_images("defective")) == [first.content]
    feedback.undo_mark(first.content, "night shift")
    assert feedback.get_marks() == {first.content: first}
    feedback.undo_mark(first.content, "day shift")
    assert feedback.get_marks() == {} and [path.name for path in tmp_path.iterdir()] == ["feedback"]


def test_a_later_config_change_overrides_console_tuning():
    tuning = Tuning(
        {"reject_threshold": 1.3, "min_defect_area": 9},
        Tuning().drop_overridden(DecisionSettings()).configured,
    )
    assert tuning.drop_overridden(DecisionSettings(reject_threshold=2.0)).tuned == {
        "min_defect_area": 9
    }
