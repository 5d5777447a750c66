from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from torch import nn

from faultline.models.feature_extractors import StitchedViews
from faultline.models.mrft.memory_bank import compute_nearest_distances
from faultline.models.runtime import Runtime, compile_graph
from faultline.models.torch_export import convert_to_openvino
from faultline.models.views import WindowLayout


def test_concurrent_conversions_match_torch(tmp_path):
    torch.manual_seed(0)
    values = torch.rand(1, 8)
    modules = [nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))) for _ in range(6)]

    def measure_difference(index):
        module, example = modules[index], values.numpy()
        runtime, key = Runtime("openvino", float32=True), (str(tmp_path), index)
        converted = compile_graph(runtime, key, lambda: module, example)(example)
        return np.abs(converted - module(values).detach().numpy()).max()

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(measure_difference, range(len(modules)))) < 1e-5


class NearestDistance(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = nn.Buffer(torch.tensor(memory))

    def forward(self, values):
        return compute_nearest_distances(values, self.memory)[:, None]


def test_heads_of_one_structure_share_a_conversion_and_keep_their_weights(tmp_path):
    rng, runtime, key = (
        np.random.default_rng(0),
        Runtime("openvino", float32=True),
        (str(tmp_path),),
    )
    values, first, second = (rng.random((rows, 8), np.float32) for rows in (1, 5, 90))
    first_graph = compile_graph(
        runtime, key, lambda: NearestDistance(first), values, {"memory": first}
    )
    second_graph = compile_graph(runtime, key, pytest.fail, values, {"memory": second})
    for graph, memory in ((first_graph, first), (second_graph, second)):
        expected = np.square(memory - values).sum(1).min()
        assert graph(values).item() == pytest.approx(expected, abs=1e-5)


def test_only_the_first_layers_are_marked_float32():
    """Checks the attribute, since scores cannot show it on a CPU without bf16."""
    vit = timm.create_model("vit_tiny_patch16_224", img_size=64)
    views = StitchedViews(vit, (1,), WindowLayout((4, 4), (4, 4), (1, 1)), 0.5, True)
    graph = convert_to_openvino(lambda: views, np.zeros((1, 64, 64, 3), np.uint8))
    is_float32 = [
        "precise_0" in operation.get_rt_info()
        for operation in graph.get_ordered_ops()
        if operation.get_type_name() in ("Convolution", "ScaledDotProductAttention")
    ]
    assert is_float32 == [True, True, False]
