import shutil

from faultline.cli.main import build_parser
from faultline.cli.promotion_output import print_comparison, print_versions
from faultline.cli.registry import run_models
from tests.helpers import make_context, make_jpeg, run_cli, write_file
from tests.workflows.promotion.helpers import list_aliases, register_variant


def test_compare_reports_changes_metrics_and_flips_and_moves_no_alias(
    home, trained_root, tmp_path, capsys
):
    data = shutil.copytree(trained_root.data, tmp_path / "data")
    for n in range(5):  # the holdout has four images, so at least one of these was trained on
        write_file(data / f"washer/test/good/leak{n}.jpg", make_jpeg(seed=f"train{n}"))
    register_variant(home, reject_threshold=0.05)
    comparison = run_cli(home, "compare", "washer", 1, 2, "--data", data)
    assert comparison["changes"]["settings"] == {"decision.reject_threshold": [None, 0.05]}
    first, second = comparison["test"]["metrics"]
    assert first["false_reject_rate"] < second["false_reject_rate"] == 1
    assert {flip["group"] for flip in comparison["test"]["flips"]} == {"test good"}
    assert "was trained on it" in comparison["test"]["problems"][0]
    context = make_context(home)
    assert list_aliases(context) == {"champion": 1, "challenger": 2}
    assert context.registry.get_version("washer", 2).status == ""

    print_comparison(comparison)
    output = capsys.readouterr().out
    assert "decision.reject_threshold: None -> 0.05" in output and "would refuse v2" in output


def test_models_lists_metrics_and_changes_and_survives_missing_files(home, capsys):
    context = make_context(home)
    missing = register_variant(home)
    register_variant(home, reject_rate=0.02)
    shutil.rmtree(context.home.get_model_directory("washer", missing.fingerprint))
    shutil.rmtree(next(home.glob(f"mlflow-artifacts/{missing.run}")))
    rows = run_models(context, build_parser().parse_args(["models", "--category", "washer"])).value
    assert [(row["number"], row["images"]) for row in rows] == [(1, 36), (2, None), (3, 36)]
    assert rows[0]["metrics"]["image_auroc"] == 1 and rows[0]["changes"] is None
    print_versions(rows)
    assert "decision.reject_rate: 0.01 -> 0.02" in capsys.readouterr().out
