"""The model directory: model.json and safetensors. Reading one executes no code from it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import safetensors.numpy

from faultline import filesystem
from faultline.errors import ModelError
from faultline.hashing import compute_sha256, hash_values
from faultline.inspection.card import ModelCard
from faultline.models.backbone import fetch_weights
from faultline.models.runtime import Array
from faultline.models.tensors import serialize_tensors
from faultline.recipe import from_dict

FORMAT = 3
MODEL_FILES = ("weights.safetensors", "model.json")  # in write order
_BACKBONE_FILES = ("backbone.safetensors", "backbone.pth")


def write_model(
    directory: str, card: ModelCard, tensors: Mapping[str, Array], with_backbone: bool = False
) -> None:
    """Everything is serialized before the first write, so an error leaves `directory` unchanged."""
    weights = serialize_tensors(tensors)
    document = {"format": FORMAT, **asdict(card), "weights_sha256": compute_sha256(weights)}
    document = _redact_strings(document)
    document["checksum"] = hash_values(document)
    if with_backbone:
        backbone = card.encoding.backbone
        source = fetch_weights(backbone.name, backbone.weights, backbone.sha256)
        name = _BACKBONE_FILES[source.suffix != ".safetensors"]
        filesystem.write_bytes(f"{directory}/{name}", source.read_bytes())
    filesystem.write_bytes(f"{directory}/{MODEL_FILES[0]}", weights)
    filesystem.write_json(f"{directory}/{MODEL_FILES[1]}", document)


def _redact_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(item) for item in value]
    return filesystem.redact_credentials(value) if isinstance(value, str) else value


def read_model(directory: str, weights: str | None = None) -> tuple[ModelCard, dict[str, Array]]:
    """`weights` names the backbone's file, if it has moved since training."""
    card, sha256 = _read_card(directory)
    try:
        data = filesystem.read_bytes(f"{directory}/{MODEL_FILES[0]}")
    except FileNotFoundError:
        data = b""
    if compute_sha256(data) != sha256:
        raise ModelError(
            f"{directory}/{MODEL_FILES[0]} is missing or damaged. Restore it, or train again."
        )
    bundled_weights = next(
        (
            f"{directory}/{name}"
            for name in _BACKBONE_FILES
            if filesystem.stat_file(f"{directory}/{name}")
        ),
        None,
    )
    backbone = card.encoding.backbone
    if source := bundled_weights or (weights and filesystem.normalize_uri(weights)):
        fetch_weights(backbone.name, source, backbone.sha256)
        card = replace(
            card, encoding=replace(card.encoding, backbone=replace(backbone, weights=source))
        )
    return card, safetensors.numpy.load(data)


def read_card(directory: str) -> ModelCard:
    return _read_card(directory)[0]


def _read_card(directory: str) -> tuple[ModelCard, str]:
    uri = f"{directory}/{MODEL_FILES[1]}"
    try:
        document = json.loads(filesystem.read_bytes(uri))
        if document["format"] > FORMAT:
            raise ModelError(
                f"{uri} has format {document['format']}, newer than this Faultline's {FORMAT}: "
                "upgrade Faultline."
            )
        if document.pop("checksum") != hash_values(document):
            raise ValueError("it does not match its checksum")
        if document.pop("format") == 1:  # settings that it lacks must not change its results
            document["recipe"]["views"]["part_window"] = False
            document["recipe"]["maps"]["region_fraction"] = 0.0
        sha256 = document.pop("weights_sha256")
        return from_dict(ModelCard, document), sha256
    except FileNotFoundError:
        raise ModelError(
            f"{filesystem.redact_credentials(directory)} is not a model directory: it has no "
            f"{MODEL_FILES[1]}."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{uri} is damaged ({error}). Restore it, or train again.") from None
