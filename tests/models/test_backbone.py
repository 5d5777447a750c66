from dataclasses import replace

import httpx
import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import faultline
from faultline import filesystem
from faultline.config import load_config
from faultline.errors import ModelError, UsageError
from faultline.hashing import compute_sha256
from faultline.models import backbone
from faultline.models.runtime import Runtime
from faultline.recipe import BackboneSettings
from tests.helpers import SMALL_RECIPE, make_image, write_file

DINOV3 = "vit_small_patch16_dinov3.lvd1689m"
GOOD = [make_image(seed=n) for n in range(6)]


@pytest.fixture(scope="module")
def random_weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "dinov3.safetensors"
    safetensors.torch.save_file(timm.create_model(DINOV3).state_dict(), path)
    return str(path)


def test_dinov3_runs_end_to_end_from_a_local_file(random_weights, tmp_path):
    fitted = faultline.fit(
        GOOD, backbone={"name": DINOV3, "weights": random_weights}, **SMALL_RECIPE
    )
    fitted.save(tmp_path)
    image = make_image(seed=9, defect="foreign body")
    assert fitted.card.encoding.backbone.patch == 16
    assert faultline.load(tmp_path).inspect(image).score == fitted.inspect(image).score
    frames = [fitted.decode_image(image).pixels]
    fast, plain = (
        fitted.card.encoding.encode_frames(frames, r)[0].features
        for r in (Runtime(), Runtime("torch", float32=True))
    )
    assert ((fast * plain).sum(-1) / 2).min() > 0.999  # the cosine, over two layers


def test_weights_with_another_hash_are_refused(washer, random_weights, tmp_path):
    washer.save(tmp_path)
    with pytest.raises(ModelError, match=r"dinov3\.safetensors holds the wrong weights"):
        faultline.load(tmp_path, weights=random_weights)
    with pytest.raises(ModelError, match="does not hold weights for vit_small_patch14"):
        faultline.fit(GOOD, backbone={"weights": random_weights}, **SMALL_RECIPE)


def test_a_failed_download_names_the_repository_and_the_settings(monkeypatch):
    def raise_download_error(*_, **__):
        raise httpx.ConnectError("no route")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_download_error)
    with pytest.raises(
        ModelError, match=rf"huggingface.co/timm/{DINOV3}.*HF_TOKEN.*backbone.weights=FILE"
    ):
        backbone.resolve_backbone(BackboneSettings(DINOV3))


@pytest.mark.parametrize(
    "name", ["hf-hub:someone/model", "resnet18", "vit_small_patch14_dinov2.nonsense"]
)
def test_only_timms_own_vits_are_backbones(name):
    with pytest.raises(UsageError, match=r"backbone\.name"):
        backbone.resolve_backbone(BackboneSettings(name))


def test_weights_in_a_bucket_are_fetched_once_and_checked(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    uri, sha256 = (
        write_file("s3://plant/weights/w.safetensors", b"weights"),
        compute_sha256(b"weights"),
    )
    with pytest.raises(ModelError, match="wrong weights"):
        backbone.fetch_weights(DINOV3, uri, "0" * 64)
    first = backbone.fetch_weights(DINOV3, uri, sha256)
    filesystem.remove_file(uri)
    assert backbone.fetch_weights(DINOV3, uri, sha256) == first and first.read_bytes() == b"weights"


def test_precision_and_runtime_move_a_score_by_under_two_percent(washer):
    images = [make_image(seed="a", defect="scratch"), make_image(seed="b", defect="stain")]
    images += [make_image(seed=f"smooth{n}") for n in range(6)]
    plain = faultline.Inspector(washer.card, washer.tensors, Runtime("torch", float32=True))
    np.testing.assert_allclose(
        [i.score for i in washer.inspect_many(images)],
        [i.score for i in plain.inspect_many(images)],
        rtol=0.02,
    )


def test_the_published_recipe_runs_through_the_same_code():
    paper = load_config(
        "paper",
        [
            "views.tokens=64",
            "views.size=6",
            "views.overlap=4",
            "mrft.epochs=10",
            "mrft.width=64",
            "mrft.learning_rate=0.002",
        ],
    ).get_recipe("")
    inspector = faultline.fit(
        GOOD, replace(paper, backbone=BackboneSettings(layers=paper.backbone.layers))
    )
    plain = faultline.Inspector(inspector.card, inspector.tensors, Runtime("torch", float32=True))
    assert plain.inspect(GOOD[0]).score == pytest.approx(inspector.inspect(GOOD[0]).score, rel=0.1)
    assert inspector.tensors["loss"][-1] < inspector.tensors["loss"][0] / 2
    assert (
        inspector.inspect(make_image(seed=9, defect="foreign body")).score
        > inspector.inspect(GOOD[0]).score
    )
