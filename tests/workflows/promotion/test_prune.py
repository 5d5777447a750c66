import os
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from faultline.cli.registry import print_prune_summary
from faultline.storage.feature_cache import FeatureCache
from faultline.storage.feedback import Feedback
from faultline.workflows.promotion.promote import retire_category, roll_back_champion
from faultline.workflows.promotion.prune import prune_home
from faultline.workflows.scoring.pipeline import score_archive
from tests.helpers import make_context, make_jpeg, read_result_rows, write_file
from tests.workflows.promotion.helpers import load_champion, register_variant


def measure_files(*directories):
    """The size of each file but the locks and the database."""
    files = (path for directory in directories for path in Path(directory).rglob("*"))
    return {
        path: path.stat().st_size
        for path in files
        if path.is_file() and "lock" not in str(path) and "mlflow.db" not in path.name
    }


def prune_with_cache(context, cache_directory, dry_run=False):
    """Keeps the machine's own graph cache out of reach."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache_directory))
        return prune_home(context, dry_run)


def test_prune_deletes_only_what_nothing_needs_and_reports_its_size(home, tmp_path, capsys):
    context, champion = make_context(home), load_champion(home)
    registry = context.registry
    Feedback(context.home, "washer").add_mark(make_jpeg(seed="marked"), "good", "operator")
    _, rolled_back, current, _ = (register_variant(home) for _ in range(4))
    registry.set_champion(rolled_back)
    roll_back_champion(context, "washer")
    registry.set_champion(current)

    write_file(tmp_path / "archive/washer/bad.jpg", make_jpeg(defect="foreign body"))
    score_archive(context, f"{tmp_path}/archive", f"{tmp_path}/out")
    overlay = tmp_path / "out" / read_result_rows(tmp_path / "out")[0]["overlay"]
    orphan = Path(shutil.copy(overlay, overlay.with_name("orphan.jpg")))

    cache = FeatureCache(context.home.get_feature_directory(champion.card.encoding.key))
    used_index, decoded = cache.load_index(), champion.decode_image(make_jpeg(seed="deleted"))
    (encoded,) = champion.card.encoding.encode_frames([decoded.pixels], champion.runtime)
    for target in (cache, FeatureCache(context.home.get_feature_directory("old encoder"))):
        target.append_index(target.write_shard({"0" * 64: encoded}))
    graphs = tmp_path / "cache/faultline/graphs"
    for name, times in (("idle.xml", (0, 0)), ("recent.xml", (0, 0)), ("recent.bin", None)):
        os.utime(write_file(graphs / name, b"graph"), times)

    before = measure_files(tmp_path)
    dry_run = prune_with_cache(context, tmp_path / "cache", dry_run=True)
    assert measure_files(tmp_path) == before and len(registry.list_versions("washer")) == 5
    summary = prune_with_cache(context, tmp_path / "cache")
    deleted = before.keys() - measure_files(tmp_path).keys()
    assert summary.items == dry_run.items
    assert summary.freed_bytes == sum(before[path] for path in deleted)
    assert {item.kind for item in summary.items} == {"versions", "features", "graphs", "overlays"}

    assert [version.number for version in registry.list_versions("washer")] == [1, 3, 4, 5]
    assert cache.load_index() == used_index and not (home / "features/old encoder").exists()
    assert overlay.exists() and orphan in deleted
    assert sorted(path.name for path in graphs.iterdir()) == ["recent.bin", "recent.xml"]
    assert not [path for path in deleted if {"feedback", "holdout"} & set(path.parts)]
    assert roll_back_champion(context, "washer")[1].number == 1
    print_prune_summary(asdict(summary))
    assert "washer v2" in capsys.readouterr().out


def test_prune_deletes_the_features_of_retired_categories_but_not_their_models(home, tmp_path):
    context = make_context(home)
    assert prune_with_cache(context, tmp_path / "cache").items == []
    for category in ("board", "washer"):
        retire_category(context, category)
    assert {item.kind for item in prune_with_cache(context, tmp_path / "cache").items} == {
        "features"
    }
    assert not measure_files(home / "features")
    assert roll_back_champion(context, "washer")[1].number == 1
