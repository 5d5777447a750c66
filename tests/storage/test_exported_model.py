import pytest

from faultline.errors import ModelError
from faultline.models.onnx_graph import OnnxGraph, write_graph_file
from faultline.models.runtime import Runtime
from faultline.storage.exported_model import load_exported_model


def test_saved_directory_loads_as_version_0_unless_a_stale_manifest_remains(washer, tmp_path):
    washer.save(directory := tmp_path / "nut")
    model = load_exported_model(str(directory), Runtime())
    assert (model.category, model.version) == ("nut", 0)
    (directory / "export.json").write_text('{"category": "a", "version": 1, "card_sha256": "0"}')
    with pytest.raises(ModelError, match="card_sha256"):
        load_exported_model(str(directory), Runtime())


def test_corrupt_graph_file_is_refused(tmp_path):
    path = write_graph_file(str(tmp_path), "name", b"graph")
    assert OnnxGraph("name", lambda: path, 0).read_bytes() == b"graph"
    with open(path, "r+b") as file:
        file.write(b"\0")
    with pytest.raises(ModelError, match="is corrupt"):
        OnnxGraph("name", lambda: path, 0).read_bytes()
