import pytest
from lab_fixtures import DEMO_MODEL

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

from torch import nn

from seedline.models.model_file import FLOAT_GRAPH
from seedline.models.training.graphs.activation_maps import compute_activation_maps
from seedline.models.training.graphs.export import export_float_graph


def test_activation_map_equals_features_weighted_by_linear_head():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(4, 6, 8, 8), nn.ReLU())
    head = nn.Linear(6, 3)
    network = nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    graph = export_float_graph(network, DEMO_MODEL.card.crop.shape)
    crops = DEMO_MODEL.samples[:1]
    with torch.no_grad():
        features = backbone(torch.tensor(crops[0]).float().permute(2, 0, 1))
        expected = torch.einsum("c,chw->hw", head.weight[2] - head.weight.mean(0), features) / features[0].numel()
    assert compute_activation_maps(graph, crops, [2], 3)[0] == pytest.approx(expected.numpy(), abs=1e-4)
    [demo_map] = compute_activation_maps(DEMO_MODEL.graphs[FLOAT_GRAPH], crops, [0], len(DEMO_MODEL.card.classes))
    assert demo_map.std() > 0
