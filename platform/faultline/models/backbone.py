"""The frozen ViT: locating its weights, and verifying their hash."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from faultline import filesystem
from faultline.errors import FaultlineError, ModelError, UsageError
from faultline.hashing import hash_values
from faultline.locks import acquire_lock
from faultline.recipe import BackboneSettings
from faultline.telemetry import disable_telemetry

# Models store the hash of these weights, so a file replaced upstream would stop them all.
_PINNED_REVISIONS = {
    "vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
    "vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
}


@dataclass(frozen=True)
class Backbone:
    """The description of a backbone that a model stores."""

    name: str
    sha256: str
    weights: str | None  # where the weights came from; None for the model hub
    patch: int  # pixels
    width: int
    depth: int


def resolve_backbone(settings: BackboneSettings) -> Backbone:
    shape = _get_dimensions(settings.name)
    weights = settings.weights and filesystem.normalize_uri(settings.weights)
    sha256 = _hash_file(fetch_weights(settings.name, weights, settings.sha256))
    return Backbone(settings.name, sha256, weights, *shape)


def fetch_weights(name: str, weights: str | None, sha256: str | None) -> Path:
    """The weights as a file on this machine, fetched at most once and checked against `sha256`."""
    if weights is None:
        path = _download_from_hub(name)
    elif filesystem.is_local(weights):
        path = Path(weights)
    else:
        path = _download_from_storage(weights, sha256)
    if not path.is_file():
        raise ModelError(
            f"The weights of {name} are not at {path}. Name the file with backbone.weights."
        )
    if sha256 and _hash_file(path) != sha256:
        if weights and not filesystem.is_local(weights):
            path.unlink()  # a cached copy, which the next call downloads again
        raise ModelError(
            f"{filesystem.redact_credentials(weights or str(path))} holds the wrong weights for "
            f"{name}: its SHA-256 is not {sha256}. "
            "Name the right file with backbone.weights."
        )
    return path


def build_backbone(backbone: Backbone, view: tuple[int, int]) -> Any:
    """The timm model for views of `view` patches, frozen."""
    path = fetch_weights(backbone.name, backbone.weights, backbone.sha256)
    try:
        vit = _create_model(
            backbone.name,
            pretrained=True,
            pretrained_cfg_overlay={"file": str(path), "custom_load": False},
            img_size=(view[0] * backbone.patch, view[1] * backbone.patch),
        )
    except Exception as error:  # timm, torch and safetensors each have their own
        reason = str(error).splitlines()[0]
        raise ModelError(
            f"{path} does not hold weights for {backbone.name}: {reason} Expected timm's layout: "
            f"model.safetensors from huggingface.co/{_get_repository(backbone.name)}."
        ) from error
    return vit.eval().requires_grad_(False)


def _get_dimensions(name: str) -> list[int]:
    """Patch, width and depth. They are kept on disk, since importing timm takes seconds."""
    cache_uri = str(
        filesystem.get_node_cache_directory() / "backbones" / f"{filesystem.escape_name(name)}.json"
    )
    if (shape := filesystem.read_json(cache_uri)) is None:
        import torch

        with torch.device("meta"):
            vit = _create_model(name)
        if not hasattr(vit, "num_prefix_tokens") or not hasattr(vit, "forward_intermediates"):
            raise UsageError(f"backbone.name: {name} is not a vision transformer.")
        shape = [vit.patch_embed.patch_size[0], vit.embed_dim, len(vit.blocks)]
        filesystem.write_json(cache_uri, shape)
    return list(shape)


def _create_model(name: str, **options: Any) -> Any:
    disable_telemetry("huggingface_hub")  # timm imports it
    import timm

    if not timm.is_model(name):  # also refuses "hf-hub:…", which downloads any repository
        raise UsageError(f"backbone.name: timm has no model {name!r}.")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UsageError(f"backbone.name: {error}") from None
    return timm.create_model(name, **options)


def _get_repository(name: str) -> str:
    if name in _PINNED_REVISIONS:  # without the slow import of timm
        return f"timm/{name}"
    disable_telemetry("huggingface_hub")
    import timm

    return str(getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None) or f"timm/{name}")


def _download_from_hub(name: str) -> Path:
    disable_telemetry("huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision = _get_repository(name), _PINNED_REVISIONS.get(name)
    cached_path = try_to_load_from_cache(repository, "model.safetensors", revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repository, "model.safetensors", revision=revision))
    except Exception as error:  # refusals and network faults share no base class
        raise ModelError(
            f"The weights of {name} could not be downloaded ({type(error).__name__}). Open "
            f"https://huggingface.co/{repository}, accept its licence if it asks, and set "
            "HF_TOKEN. Or fetch model.safetensors from there on another machine, and pass "
            "--set backbone.weights=FILE (a path or an s3:// URI)."
        ) from error


def _download_from_storage(uri: str, sha256: str | None) -> Path:
    version = sha256 or hash_values(uri, (info := filesystem.stat_file(uri)) and info.version_token)
    path = (
        filesystem.get_node_cache_directory()
        / "weights"
        / f"{filesystem.escape_name(version)}{Path(uri).suffix}"
    )
    with acquire_lock(f"{path}.lock"):
        if not path.exists():
            try:
                filesystem.write_bytes(str(path), filesystem.read_bytes(uri))
            except FileNotFoundError:
                raise FaultlineError(
                    f"backbone.weights: {filesystem.redact_credentials(uri)} does not exist."
                ) from None
        if not sha256 and not (by_hash := path.with_stem(_hash_file(path))).exists():
            os.link(path, by_hash)  # workers on this node ask for it by hash
    return path


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_mtime_ns)


@cache
def _hash_file_version(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
