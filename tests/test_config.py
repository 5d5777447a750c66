import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.cli.main import main
from faultline.config import PRESETS, Config, DataSettings, load_config
from faultline.errors import UsageError
from faultline.models.views import plan_views
from faultline.recipe import from_dict
from tests.helpers import write_file


def test_default_yaml_states_the_codes_own_defaults():
    assert replace(load_config(), data=DataSettings()) == Config()


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS.glob("*.yaml")])
def test_every_preset_loads(preset):
    assert (load_config(preset) == load_config()) == (preset == "default")


def test_the_paper_preset_has_sixteen_views_of_224_pixels():
    tiles, views = plan_views((900, 700), load_config("paper").views, 16)
    assert (tiles.grid, views.window, views.count) == ((28, 28), (14, 14), (4, 4))


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("mrft.stepz=3", "mrft.stepz is not a setting. Did you mean steps?"),
        ("mrtf.steps=3", "Did you mean mrft?"),
        ("mrft.steps=many", "mrft.steps must be an integer, got 'many'"),
        ("mrft.steps=true", "mrft.steps"),
        ("decision.reject_rate=1", "decision.reject_rate must be between 0 and 1"),
        ("decision.reject_rate=0,01", "'0,01'"),
        ("categories.a.views.size=1", "categories.a.views.overlap"),
        ("categories.a.serve.max_images=1", "categories.a.serve is not a setting"),
        ("archive.category={line}", "not in archive.pattern"),
        ("decision.min_defect_area=1:30", "'1:30'"),
        ("cluster.gpus_per_actor=1.5", "cluster.gpus_per_actor must be below 1 or a whole number"),
        ("named_paths.file=[]", "named_paths is not a setting"),
        ("steps", "section.key=value"),
    ],
)
def test_a_wrong_setting_is_named_before_any_work(setting, expected_message, capsys):
    assert main(["train", "nowhere", "--set", setting]) == 2
    assert expected_message in capsys.readouterr().err


def test_values_are_read_as_people_type_them(tmp_path):
    text = (
        "\ufeffmrft:\r\n  learning_rate: 1e-3\r\nmaps:\r\n"
        "categories:\r\n  01: {method: ocformer}\r\n"
    )
    config = load_config(
        write_file(tmp_path / "c.yaml", text.encode()),
        ["archive.pattern={line}/{date}/…", "archive.category={line}"],
    )
    assert (config.mrft.learning_rate, config.archive.category) == (0.001, "{line}")
    assert (config.get_recipe("01").method, config.get_recipe("1").method) == ("ocformer", "mrft")


@given(st.integers(0, 10**6), st.integers(0, 3))
def test_leading_zeros_do_not_make_a_number_octal(number, zero_count):
    config = load_config(None, [f"decision.min_defect_area={'0' * zero_count}{number}"])
    assert config.decision.min_defect_area == number


def test_a_value_on_the_command_line_has_no_comment():
    assert load_config(None, ["decision.roi=part #2.png"]).decision.roi == "part #2.png"


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("mrft", "variant", "Published"),
        ("mrft", "steps", True),
        ("mrft", "steps", 2.5),
        ("views", "bits", 9),
        ("backbone", "layers", 8),
        ("decision", "roi_boxes", [[0, 0, 1]]),
        ("runtime", "engine", "gpu"),
        ("data", "labels", {"scrap": 1}),
    ],
)
def test_python_and_the_command_line_refuse_the_same_values(section, key, value):
    with pytest.raises(UsageError, match=rf"{section}\.{key}") as python_error:
        from_dict(Config, {section: {key: value}})
    with pytest.raises(UsageError) as command_line_error:
        load_config(None, [f"{section}.{key}={json.dumps(value)}"])
    assert str(command_line_error.value) == str(python_error.value)


def test_a_key_set_twice_is_refused(tmp_path):
    with pytest.raises(UsageError, match="'mrft' is set twice"):
        load_config(write_file(tmp_path / "c.yaml", b"mrft: {steps: 1}\nmrft: {width: 8}\n"))


def test_the_cluster_preset_has_no_default_data(capsys):
    assert main(["train", "--config", "cluster"]) == 2
    assert "faultline train DATA" in capsys.readouterr().err
