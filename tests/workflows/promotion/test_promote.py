from dataclasses import asdict

import mlflow
import pytest

import faultline
from faultline import filesystem
from faultline.cli.promotion_output import print_promotion_result
from faultline.errors import FaultlineError, NotFoundError
from faultline.recipe import DecisionSettings
from faultline.storage.feedback import Feedback
from faultline.storage.home import Home
from faultline.workflows.promotion.gate_dataset import GateDataset
from faultline.workflows.promotion.promote import (
    promote_version,
    retire_category,
    roll_back_champion,
    submit_version,
)
from faultline.workflows.scoring.pipeline import score_archive
from tests.helpers import (
    SMALL_RECIPE,
    make_context,
    make_image,
    make_jpeg,
    read_result_rows,
    register_inspector,
    run_cli,
    write_file,
)
from tests.webhook import run_webhook
from tests.workflows.promotion.helpers import (
    list_aliases,
    load_champion,
    make_quick_context,
    register_variant,
)

TORCH_ENGINE = "runtime.engine=torch"  # a new head runs without a conversion to OpenVINO


def test_a_model_trained_on_a_bad_set_is_refused_unless_forced(home):
    contaminated = [
        make_image(seed=n, defect=("foreign body", "stain", None)[n % 3]) for n in range(24)
    ]
    register_inspector(home, "washer", faultline.fit(contaminated, **SMALL_RECIPE))
    result = run_cli(home, "promote", "washer", status=1)
    assert any("lets through" in reason for reason in result["judgement"]["reasons"])
    assert (
        result["judgement"]["flips"]
        and make_context(home).registry.get_version("washer").number == 1
    )
    assert "go together" in run_cli(home, "promote", "washer", "--force", status=2)
    assert promote_version(make_context(home), "washer", reason="a trial on line 2").promoted

    client = make_context(home).registry.client
    runs = client.search_runs(
        [client.get_experiment_by_name("faultline").experiment_id], "params.version = '2'"
    )
    assert {(run.data.params["decision"], run.data.params.get("reason")) for run in runs} == {
        ("refused", None),
        ("forced", "a trial on line 2"),
    }


def test_a_model_that_rejects_good_parts_is_refused(home):
    validation = [
        [write_file(home / f"v{n}.jpg", make_jpeg(seed=f"v{n}")), str(n), False] for n in range(4)
    ]
    filesystem.write_json(f"{home}/evidence/washer/validation.json", validation)
    register_inspector(
        home,
        "washer",
        load_champion(home).with_decision_settings(DecisionSettings(reject_threshold=0.05)),
    )
    reasons = promote_version(make_quick_context(home), "washer").judgement.reasons
    assert "of the 8 good images" in reasons[-1]


def test_a_blind_model_never_becomes_champion(home):
    register_inspector(
        home,
        "washer",
        load_champion(home).with_decision_settings(
            DecisionSettings(reject_threshold=1e6, review_threshold=1e6)
        ),
    )
    result = promote_version(make_quick_context(home), "washer", reason="even so")
    assert result.judgement.blind and not result.promoted


def test_no_challenger_may_pass_a_marked_defect(home):
    Feedback(Home(str(home)), "washer").add_mark(make_jpeg(seed="train3"), "defective", "inspector")
    register_inspector(home, "washer", load_champion(home))
    result = promote_version(make_quick_context(home), "washer")
    assert "marked defective" in result.judgement.reasons[0]


def test_the_archive_is_replayed_if_configured(home, tmp_path):
    for n in range(5):
        write_file(tmp_path / f"archive/washer/{n}.jpg", make_jpeg(seed=n))
    score_archive(make_quick_context(home), f"{tmp_path}/archive", f"{tmp_path}/out")
    register_inspector(home, "washer", load_champion(home))
    result = promote_version(make_quick_context(home, f"gate.replay={tmp_path}/out"), "washer")
    assert result.promoted and ("replayed", 5) in [
        (r.group, r.images) for r in result.judgement.rates
    ]


def test_rollback_follows_the_history_including_aliases_moved_in_mlflow(home):
    context = make_quick_context(home)
    for _ in range(2):
        register_inspector(home, "washer", load_champion(home))
    assert promote_version(context, "washer", 2).promoted
    context.registry.client.set_registered_model_alias(
        "washer", "champion", "3"
    )  # as MLflow's UI does
    assert run_cli(home, "rollback", "washer") == {"category": "washer", "champion": 2, "was": 3}
    assert roll_back_champion(context, "washer")[1].number == 1
    with pytest.raises(NotFoundError, match="no champion before"):
        roll_back_champion(context, "washer")


def test_python_batch_export_and_pyfunc_give_one_score(home, tmp_path, monkeypatch):
    image = write_file(tmp_path / "part.jpg", make_jpeg(defect="scratch"))
    expected = load_champion(home).inspect(image).score
    run_cli(home, "score", image, "--category", "washer", "--out", tmp_path / "out")
    run_cli(home, "export", "washer", tmp_path / "exported")
    source = make_context(home).registry.client.get_model_version("washer", "1").source
    predicted = mlflow.pyfunc.load_model(source).predict(image)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(
        "faultline.models.backbone._download_from_hub", lambda _: pytest.fail("went to the hub")
    )
    exported = faultline.load(tmp_path / "exported").inspect(image)
    assert [
        read_result_rows(tmp_path / "out")[0]["score"],
        predicted["score"][0],
        exported.score,
    ] == pytest.approx([expected] * 3, rel=1e-3)


def test_passing_marked_images_that_it_trained_on_does_not_offset_false_rejects(home):
    images = [make_jpeg("board", f"train{n}") for n in range(12)]
    for image in images[:4]:
        Feedback(Home(str(home)), "washer").add_mark(image, "good", "operator")
    register_inspector(home, "washer", faultline.fit(images, **SMALL_RECIPE))
    result = promote_version(make_quick_context(home, TORCH_ENGINE), "washer")
    rates = {(row.group, row.is_trained_on): row for row in result.judgement.rates}
    assert rates["marked good", True].challenger["rejected"] == 0
    assert rates["marked good", True].champion["stopped"] == 1
    assert not result.promoted and "4 of 4 held-out good" in result.problems[0]


def test_a_model_that_reviews_every_good_image_is_refused_and_loses_its_alias(home):
    context = make_quick_context(home)
    register_variant(home, review_threshold=0.01)
    reasons = promote_version(context, "washer").problems
    assert all("decision.review_rate=0.05" in reason for reason in reasons) and len(reasons) == 2
    assert list_aliases(context) == {"champion": 1}
    champion = context.registry.get_version("washer")
    assert submit_version(context, champion, promote=True).problems == []


def test_low_thresholds_need_configured_rates_and_the_usual_ones_can_return(home):
    context = make_quick_context(home)
    usual = context.registry.get_version("washer")
    register_variant(home, reject_threshold=0.3)
    assert "cross-validated good images" in promote_version(context, "washer").problems[0]
    assert promote_version(context, "washer", reason="a trial").promoted
    submission = submit_version(make_context(home), usual, promote=True)
    assert (submission.version, submission.alias, submission.problems) == (1, "champion", [])

    configured = register_variant(home, reject_rate=0.6, review_rate=0.8)
    for version in (configured, usual, configured):
        assert submit_version(context, version, promote=True).alias == "champion"


def test_a_first_version_is_judged_against_the_limits(home):
    context = make_quick_context(home, TORCH_ENGINE)
    usual = load_champion(home)
    context.registry.client.delete_registered_model("washer")
    strict = usual.with_decision_settings(DecisionSettings(reject_threshold=0.3))
    refusal = submit_version(context, register_inspector(home, "washer", strict), promote=False)
    assert refusal.alias == "challenger" and "decision.reject_rate=0.01" in refusal.problems[0]

    few = [make_jpeg(seed=f"few{n}") for n in range(5)]
    contaminated = [
        make_jpeg(seed=f"few{n}", defect=None if n > 1 else "foreign body") for n in range(44)
    ]
    for images, defect_names in ((few, set()), (contaminated, {"image 0", "image 1"})):
        context.registry.client.delete_registered_model("washer")
        inspector = faultline.fit(images, **SMALL_RECIPE)
        assert set(inspector.card.set_aside[:2]) == defect_names
        version = register_inspector(home, "washer", inspector)
        assert submit_version(context, version, promote=False).alias == "champion"


def test_a_champion_that_passes_a_marked_defect_is_reported_then_replaced(home):
    context, defect = make_quick_context(home), make_jpeg(seed="return", defect="stain")
    usual = context.registry.get_version("washer")
    threshold = 1.1 * load_champion(home).inspect(defect).score
    lenient = register_variant(home, reject_threshold=threshold, review_threshold=threshold)
    context.registry.set_champion(lenient)
    Feedback(context.home, "washer").add_mark(defect, "defective", "operator", uri="return.jpg")
    (problem,) = submit_version(context, lenient, promote=False).problems
    assert "version 2, passes 1 of the images marked defective, such as return.jpg" in problem

    assert submit_version(context, usual, promote=True).problems == []
    assert load_champion(home).inspect(defect).verdict == "reject"


def test_a_mark_overrides_the_label_of_a_held_out_image(home):
    context = make_quick_context(home)
    marked, *others = GateDataset(context.home, "washer").list_holdout()
    Feedback(context.home, "washer").add_mark(
        filesystem.read_bytes(marked.image), "defective", "qa"
    )
    dataset = GateDataset(context.home, "washer")
    assert (
        dataset.list_holdout() == others and marked.image not in dataset.list_base_images().values()
    )


def test_a_dry_run_prints_the_decision_and_changes_nothing(home, capsys):
    context = make_quick_context(home)
    register_variant(home)
    result = promote_version(context, "washer", dry_run=True)
    assert result.accepted and not result.promoted
    assert list_aliases(context) == {"champion": 1, "challenger": 2}
    assert context.registry.get_version("washer", 2).status == ""
    print_promotion_result(asdict(result))
    output = capsys.readouterr().out
    assert "cross-validated good, rejected" in output and "would be promoted" in output


def test_a_refusal_goes_to_the_webhook_once(home):
    register_variant(home, reject_threshold=0.05)
    with run_webhook() as webhook:
        context = make_quick_context(home, f"notify.webhook={webhook.url}")
        promote_version(context, "washer", dry_run=True)
        assert not webhook.events
        results = [promote_version(context, "washer") for _ in range(2)]
    (event,) = webhook.events
    assert (event["event"], event["subject"]) == ("promotion_refused", "washer v2")
    assert event["details"]["reasons"] == results[0].problems


def test_train_does_not_undo_a_rollback_or_a_return_to_an_older_version(home):
    context = make_quick_context(home)
    rolled_back, replaced = register_variant(home), register_variant(home)
    context.registry.set_champion(rolled_back)
    roll_back_champion(context, "washer")
    context.registry.set_champion(replaced)
    assert promote_version(context, "washer", 1).promoted
    for version in (rolled_back, replaced):
        assert submit_version(context, version, promote=True).alias is None
    assert list_aliases(context) == {"champion": 1}


@pytest.mark.parametrize("write_count", [0, 1, 2])
def test_an_interrupted_rollback_has_either_happened_or_not(home, monkeypatch, write_count):
    context = make_quick_context(home)
    registry, writes = context.registry, []
    for _ in range(2):
        registry.set_champion(register_variant(home))

    def interrupt_write(write):
        def call_write(*arguments):
            if len(writes) == write_count:
                raise ConnectionError("interrupted")
            writes.append(write(*arguments))

        return call_write

    with monkeypatch.context() as patch, pytest.raises(FaultlineError, match="interrupted"):
        for name in ("set_registered_model_tag", "set_registered_model_alias"):
            patch.setattr(registry.client, name, interrupt_write(getattr(registry.client, name)))
        roll_back_champion(context, "washer")
    champion = registry.get_version("washer").number
    assert champion == (2 if write_count == 2 else 3)
    assert roll_back_champion(context, "washer")[1].number == champion - 1


def test_a_retired_category_has_no_champion_until_a_person_restores_it(home):
    context = make_quick_context(home)
    champion = retire_category(context, "washer")
    assert list(context.registry.get_champions()) == ["board"]
    for version in (champion, register_inspector(home, "washer", context.load_inspector(champion))):
        assert submit_version(context, version, promote=True).promotion is None
    assert roll_back_champion(context, "washer") == (None, champion)
    assert context.registry.get_champions()["washer"] == champion
    assert not context.registry.is_retired("washer")
    with pytest.raises(NotFoundError, match="The categories are: board, washer"):
        retire_category(context, "bolt")


def test_a_model_with_labelled_defects_meets_the_gate_and_names_them_through_pyfunc(home):
    context = make_quick_context(home)
    defects = [make_jpeg(seed=f"defect{n}", defect="foreign body") for n in range(5)]
    for defect in defects:
        Feedback(context.home, "washer").add_mark(defect, "defective", "operator")
    good = [make_jpeg(seed=f"good{n}") for n in range(24)]
    faint = [make_jpeg(seed=f"faint{n}") for n in range(3)]  # as hard to see as a defect can be
    labelled = {"dirt": defects[:4], None: faint}
    inspector = faultline.fit(
        good, defects=labelled, decision={"escape_rate": 0.05}, **SMALL_RECIPE
    )
    version = register_inspector(home, "washer", inspector)

    result = promote_version(context, "washer")
    rows = [row for row in result.judgement.rates if row.group == "marked defects"]
    assert {row.is_trained_on: row.images for row in rows} == {True: 4, False: 1}
    assert inspector.card.thresholds.review_rate > 0.25 and result.promoted, result.problems

    model = mlflow.pyfunc.load_model(context.registry.get_source_uri(version))
    defect_types = model.predict([defects[0], good[0]])["defect_type"]
    assert defect_types[0] == "dirt" and defect_types.isna()[1]
