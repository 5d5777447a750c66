"""Settings that pass from one training run to the next."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from faultline.config import load_config
from faultline.errors import UsageError
from faultline.images.decode import to_png
from faultline.inspection.serialization import read_model, write_model
from faultline.recipe import Recipe
from faultline.registry.versions import Version
from faultline.storage.home import Home
from faultline.storage.settings_history import record_settings
from faultline.workflows.training.registry_state import RegistryState
from faultline.workflows.training.settings import check_category_names, resolve_settings
from tests.helpers import ROOT, write_file

MASK = to_png(np.tri(32, dtype=bool))


def resolve_and_record(home, *overrides, file=None, state=None, fingerprint="latest"):
    home = Home(str(home))
    config = load_config(file, overrides)
    settings = resolve_settings(config, home, "washer", state or RegistryState())
    record_settings(home, "washer", fingerprint, settings.chosen)
    return settings


def get_finding_lines(settings):
    return {finding.kind: finding.files for finding in settings.findings}


def test_a_setting_lasts_until_it_is_named_again(tmp_path):
    resolve_and_record(tmp_path, "views.smallest_defect=20", "categories.washer.training.seed=3")
    settings = resolve_and_record(tmp_path, "categories.board.training.seed=4")
    assert (settings.recipe.views.smallest_defect, settings.recipe.training.seed) == (20, 3)
    assert "training.seed=3" in get_finding_lines(settings)["kept settings"]
    resolve_and_record(tmp_path, "views.smallest_defect=null")
    recipe = resolve_and_record(tmp_path).recipe
    assert (recipe.views.smallest_defect, recipe.training.seed) == (None, 3)
    assert resolve_and_record(tmp_path, file="default").recipe == Recipe()


def test_a_config_file_replaces_the_previous_file_but_not_the_command_line(tmp_path):
    fast = resolve_and_record(tmp_path, "training.seed=3", file="fast").recipe
    assert resolve_and_record(tmp_path).recipe == fast
    expected = load_config("ocformer", ["training.seed=3"]).get_recipe()
    assert resolve_and_record(tmp_path, file="ocformer").recipe == expected


@pytest.mark.parametrize("status", ["refused", "rolled back"])
def test_settings_of_a_withdrawn_version_are_named_and_not_inherited(tmp_path, status):
    resolve_and_record(tmp_path, "training.seed=3", fingerprint="a")
    resolve_and_record(tmp_path, "decision.min_defect_area=90", fingerprint="b")
    champion = Version("washer", 1, "a", "", 0, ("champion",))
    state = RegistryState((champion, Version("washer", 2, "b", "", 0, (), status)), champion)
    settings = resolve_and_record(tmp_path, state=state)
    assert (settings.recipe.training.seed, settings.recipe.decision.min_defect_area) == (3, 0)
    assert get_finding_lines(settings)["dropped settings"] == ("decision.min_defect_area=90",)


def test_weights_are_not_inherited_by_another_backbone_and_credentials_are_not_stored(tmp_path):
    resolve_and_record(tmp_path, "backbone.weights=/models/small.safetensors")
    assert resolve_and_record(tmp_path).recipe.backbone.weights == "/models/small.safetensors"
    other = resolve_and_record(tmp_path, "backbone.name=vit_base_patch14_reg4_dinov2.lvd142m")
    assert other.recipe.backbone.weights is None
    signed_url = "https://127.0.0.1/weights?X-Amz-Signature=secret"
    signed = resolve_and_record(tmp_path, f"backbone.weights={signed_url}")
    assert signed.recipe.backbone.weights == signed_url
    assert "secret" not in (tmp_path / "settings/washer/history.json").read_text()


def test_masks_from_the_config_and_the_console_move_with_the_home(tmp_path):
    mask_path = Path(write_file(tmp_path / "mask.png", MASK))
    first = resolve_and_record(tmp_path / "old", f"decision.roi={mask_path}")
    console_mask = to_png(np.ones((8, 8), bool))
    console_uri = write_file(tmp_path / "old/masks/washer/0123456789abcdef.png", console_mask)
    mask_path.unlink()
    home = shutil.move(tmp_path / "old", tmp_path / "new")
    tuned = RegistryState(tuning=replace(first.tuning, tuned={"roi": console_uri}))
    for state, expected in ((tuned, console_mask), (RegistryState(), MASK)):
        roi = Path(resolve_and_record(home, state=state).recipe.decision.roi)
        assert roi.is_relative_to(home) and roi.read_bytes() == expected
    assert not (tmp_path / "old").exists()
    with pytest.raises(UsageError, match=r"decision\.roi: .*mask\.png does not exist"):
        resolve_and_record(home, f"decision.roi={mask_path}")


def test_history_of_format_1_is_read():
    home = Home(str(Path(__file__).parent / "settings_format_1"))
    recipe = resolve_settings(load_config(), home, "washer", RegistryState()).recipe
    assert (recipe.backbone.layers, recipe.views.smallest_defect) == ((8,), 20)


def test_a_model_of_format_1_passes_on_the_settings_that_were_not_its_defaults(tmp_path):
    directory, resaved_directory = (
        str(ROOT / "tests/storage/format_1/mrft"),
        str(tmp_path / "model"),
    )
    card, tensors = read_model(directory)
    write_model(resaved_directory, card, tensors)
    for index, model_directory in enumerate((directory, resaved_directory)):
        state = RegistryState(latest_model_directory=model_directory)
        views = resolve_and_record(tmp_path / str(index), state=state).recipe.views
        assert views.tokens == card.recipe.views.tokens != Recipe().views.tokens
        assert views.pooling == Recipe().views.pooling != card.recipe.views.pooling
        assert views.part_window


@pytest.mark.parametrize("name", ["Bottle", "botle", "bottle "])
def test_a_misspelt_category_in_a_config_file_is_refused(tmp_path, name):
    text = f"categories: {{'{name}': {{training: {{seed: 1}}}}}}"
    config = load_config(write_file(tmp_path / "config.yaml", text.encode()))
    with pytest.raises(UsageError, match=f"categories.{name}: .* Did you mean 'bottle'"):
        check_category_names(config, {"bottle", "cable"})


def test_another_data_sets_category_is_accepted_in_a_file_but_not_on_the_command_line(tmp_path):
    text = b"categories: {line1: {training: {seed: 1}}, line2: {training: {seed: 2}}}"
    check_category_names(load_config(write_file(tmp_path / "config.yaml", text)), {"line1"})
    with pytest.raises(UsageError, match="no category 'screw'"):
        check_category_names(load_config(None, ["categories.screw.training.seed=1"]), {"line1"})
