import pytest
from torch import nn

from sharded.layout import find_units, select_modules, select_names


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        return self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, vocabulary=4):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(8, vocabulary, bias=False)

    def forward(self, x):
        return x


def units(module, selector=None):
    names, params = zip(*module.named_parameters(), strict=True)
    chosen = None if selector is None else select_modules(module, selector, "units")
    return {unit.name: [names[i] for i in unit.members] for unit in find_units(module, list(params), chosen)}


def test_repeated_blocks_are_units_and_small_leftovers_go_to_the_root():
    found = units(Net())
    assert list(found) == ["root", "blocks.0", "blocks.1", "blocks.2"]
    assert found["root"] == ["embed.weight", "head.weight"]


def test_large_leaves_are_units():
    assert list(units(Net(vocabulary=4096))) == ["embed", "blocks.0", "blocks.1", "blocks.2", "head"]


def test_a_weight_of_two_units_belongs_to_the_module_that_calls_both():
    net = Net(vocabulary=4096)
    net.head.weight = net.embed.weight
    net.blocks[2].norm = net.blocks[0].norm
    assert units(net)["root (shared)"] == ["embed.weight", "blocks.0.norm.weight", "blocks.0.norm.bias"]


def test_the_blocks_of_a_stage_are_units_and_not_the_stage():
    net = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(2)))
    assert list(units(net)) == ["0.0", "0.1", "1.0", "1.1"]


def test_modules_that_hugging_face_would_not_split_are_units():
    net = nn.ModuleDict({"first": Block(), "last": nn.Linear(8, 8)})
    assert "first" not in units(net)
    net._no_split_modules = {"Block"}
    assert list(units(net)) == ["first", "root"]


def test_what_is_neither_repeated_nor_a_leaf_is_split_by_size():
    net = nn.ModuleDict({"encoder": Block(96), "decoder": nn.Sequential(Block(96))})
    net["encoder"].mlp, net["decoder"][0].mlp = nn.Bilinear(96, 96, 1), nn.Bilinear(96, 96, 1)
    for block in (net["encoder"], net["decoder"][0]):
        block.gate = nn.Linear(96, 96)
    assert list(units(net)) == ["encoder", "decoder.0"]


@pytest.mark.parametrize(
    "selector",
    [
        lambda net: [Block],
        lambda net: Block,
        lambda net: ["blocks.*"],
        lambda net: net.blocks,
        lambda net: list(net.blocks),
        lambda net: lambda name, module: isinstance(module, Block),
    ],
)
def test_every_form_of_selector_finds_the_blocks(selector):
    net = Net()
    assert list(units(net, selector(net))) == ["root", "blocks.0", "blocks.1", "blocks.2"]


@pytest.mark.parametrize(
    "selector",
    [
        ["embed"],
        ["*bed.weight"],
        [nn.Embedding],
        lambda name, param: "blocks" not in name and "head" not in name,
        lambda name, module: isinstance(module, nn.Embedding),
        lambda name, module: module.__class__ is nn.Embedding and module.num_embeddings == 4,
    ],
)
def test_a_selector_of_tensors_takes_modules_too(selector):
    assert select_names(Net(), selector) == {"embed.weight"}


def test_a_tied_weight_is_selected_under_all_its_names():
    net = Net().requires_grad_(False)
    net.head.weight = net.embed.weight.requires_grad_()
    assert select_names(net, "trainable") == select_names(net, ["head"]) == {"embed.weight", "head.weight"}
