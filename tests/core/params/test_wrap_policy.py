import pytest
from torch import nn

from lightning_zero.core.params.wrap_policy import ROOT_UNIT, find_units, merge_units
from tests.models import Layer, Net


def test_blocks_are_units_and_small_layers_are_the_rest():
    net = Net()
    units = find_units(net)
    assert units.names == ["", "layers.0", "layers.1", "layers.2"]
    assert [units.of_parameter[id(p)] for p in (net.first.weight, net.layers[1].norm.bias)] == [ROOT_UNIT, 2]


def test_stages_are_opened_and_large_layers_stand_alone():
    def stage():
        return nn.Sequential(Layer(), Layer())

    model = nn.ModuleDict(
        {"table": nn.Embedding(2**15, 11), "stages": nn.Sequential(stage(), stage(), nn.LayerNorm(11))}
    )
    assert find_units(model).names == ["", "table", "stages.0.0", "stages.0.1", "stages.1.0", "stages.1.1"]


def test_a_parameter_that_units_share_goes_to_the_rest():
    net = Net()
    net.layers[2].linear.weight = net.layers[0].linear.weight
    assert find_units(net).of_parameter[id(net.layers[0].linear.weight)] == ROOT_UNIT


@pytest.mark.parametrize("choice", [[nn.LayerNorm], ["LayerNorm"], ["layers.*.norm"]])
def test_units_can_be_named(choice):
    assert find_units(Net(depth=2), choice).names == ["", "layers.0.norm", "layers.1.norm"]


def test_a_name_that_matches_nothing_lists_the_classes():
    with pytest.raises(ValueError, match=r"'Block', which matches no module.*Layer, LayerNorm, Linear"):
        find_units(Net(), ["Block"])


def merged(model, bucket_bytes=2**20):
    return merge_units(model, find_units(model), bucket_bytes).numbers


def test_small_neighbours_share_a_unit_of_at_most_a_bucket_and_an_eighth_of_the_model():
    layer_bytes = sum(p.nbytes for p in Layer().parameters())
    assert merged(Net(depth=32)) == [ROOT_UNIT, *(1 + index // 4 for index in range(32))]
    assert merged(Net(depth=32), 2 * layer_bytes) == [ROOT_UNIT, *(1 + index // 2 for index in range(32))]
    assert merged(Net(depth=7)) == list(range(8))


def test_lists_that_may_run_in_turns_are_not_merged():
    model = nn.ModuleDict({name: nn.ModuleList(Layer() for _ in range(16)) for name in ("attentions", "mlps")})
    assert merged(model) == list(range(33))
