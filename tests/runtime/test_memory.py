"""What a step holds on to, and what it gathers."""

import torch
from torch import nn

import sharded
from tests.support.memory import LiveBytes

WIDTH = 1024
MATRIX = 4 * WIDTH * WIDTH


def blocks(count=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(count)))


def backward(model):
    model(torch.ones(WIDTH)).sum().backward()


def test_small_gradients_that_are_never_zeroed_hold_on_to_no_large_one(ranks):
    def program():
        model = sharded.ShardedModule(blocks())
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.dim() == 2])
        with LiveBytes() as memory:
            for _ in range(2):
                backward(model)
                optimizer.zero_grad()
            sharded.all_reduce(model, 0)  # Until the ranks meet, another may still be reading the gradients.
        assert memory.now < MATRIX / 20

    ranks.on("sim").run(program)


def test_an_unused_parameter_does_not_make_accumulation_hold_gradients_twice(ranks):
    def peak(unused):
        module = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
        for layer in module if unused else ():
            layer.unused = nn.Parameter(torch.ones(2))
        model = sharded.ShardedModule(module)
        model(torch.ones(256)).sum().backward()
        with LiveBytes() as memory:
            model(torch.ones(256)).sum().backward()
        return memory.peak

    assert all(ranks.on("sim").run(lambda: peak(unused=True) < 1.01 * peak(unused=False)))


def test_wrapped_models_that_another_calls_are_released_one_after_the_other(ranks):
    class Outer(nn.Linear):
        def forward(self, x):
            for model in self.others:
                x = model(x)
                self.held.append(sum(sharded.stats(one).whole_bytes for one in self.others))
            return super().forward(x)

    def program():
        module = Outer(8, 8)
        module.others, module.held = [sharded.ShardedModule(nn.Linear(8, 8)) for _ in range(5)], []
        with torch.no_grad():
            sharded.ShardedModule(module)(torch.ones(8))
        return module.held

    assert ranks.run(program) == [[4 * (8 * 8 + 8)] * 5] * 2


def test_a_module_that_takes_a_units_place_gathers_nothing(ranks):
    def program():
        model = sharded.ShardedModule(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        model.module[1] = nn.Identity()
        model(torch.ones(4))
        return sharded.stats(model).gathers_by_unit

    assert ranks.run(program) == [{"0": 1}] * 2


def test_the_backward_prefetches_while_the_unit_that_stayed_whole_computes(ranks):
    def program():
        model, seen = sharded.ShardedModule(blocks(2)), []

        def watch(layer, args, output):
            output.register_hook(lambda grad: seen.append(sharded.stats(model).gathers_by_unit["0"]))

        backward(model)
        model.module[1][0].register_forward_hook(watch)
        backward(model)
        return seen

    assert ranks.on("sim").run(program) == [[4]] * 2


def test_a_whole_is_a_tensor_in_its_own_right_and_no_view(ranks):
    def program():
        model = sharded.ShardedModule(nn.Linear(3, 5))
        with torch.no_grad():
            whole = sharded.full(model.weight)
        whole.detach_().add_(torch.ones(3, requires_grad=True))
        return whole.requires_grad

    assert ranks.run(program) == [True, True]
