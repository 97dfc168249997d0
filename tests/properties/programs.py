"""Random programs, as plain data, and the interpreter that runs one on either side of a comparison.

The interpreter skips an action that the plain model would refuse, so a program stays valid when actions are removed.
"""

from __future__ import annotations

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import sharded
from tests.properties.models import WIDTH, Design, Planted, Route, build, draw_design, draw_route, parameter_names, some
from tests.scenarios.models import FusedLoss, saved_and_loaded


@dataclass
class Program:
    designs: list[Design]  # With two, the first model's output is the second's input.
    actions: list[tuple]  # The name of a method of `Interpreter`, and its arguments.
    enclosing: tuple[str, ...]  # The enclosing verbs that its routes may hold.

    @property
    def reentrant(self) -> bool:
        """Reentrant checkpoints rule out `torch.autograd.grad` and `inputs=`."""
        return "reentrant" in self.enclosing


def draw_program(rng: random.Random, ranks: int = 3) -> Program:
    designs = [draw_design(rng)]
    layers = len(designs[0].hidden)
    if rng.random() < 0.2 and len((second := draw_design(rng)).hidden) >= layers:
        designs.append(second)
    enclosing = rng.choice([(), ("no_grad", "checkpoint"), ("no_grad", "checkpoint", "reentrant")])
    differing = rng.random() < 0.7
    names = parameter_names(layers)

    def by_rank(draw):
        return [draw() for _ in range(ranks)] if differing else [draw()] * ranks

    def route(planted: str | None = None, enclosing: tuple[str, ...] = enclosing) -> Route:
        moves = draw_route(rng, layers, enclosing)
        if planted:
            moves.insert(rng.randint(0, len(moves)), (planted, 0))
        return moves

    def coin(chance: float = 0.5) -> bool:
        return rng.random() < chance

    def routes(most: int, **options) -> list[Route]:
        return [route(**options) for _ in range(rng.randint(0, most))]

    kinds = {
        "forward": (9, lambda: (by_rank(route), coin(0.15) and by_rank(lambda: rng.choice(names)))),
        "backward": (9, lambda: (rng.randrange(4), coin(0.3), coin(0.3), coin(0.75))),
        "differentiate": (1, lambda: (rng.randrange(4), some(rng, names, 0.2, 1), coin())),
        "penalize": (1, lambda: (by_rank(route),)),
        "forget": (1, lambda: (rng.randrange(4),)),
        "evaluate": (2, lambda: (by_rank(lambda: routes(2, enclosing=())), coin(), coin(0.3))),
        "look": (1, lambda: (by_rank(lambda: some(rng, names, 0, 0.1)),)),
        "uneven": (1, lambda: (by_rank(lambda: [(moves, coin()) for moves in routes(3)]),)),
        "set_mode": (1, lambda: (rng.choice(["", *(f"layers.{i}" for i in range(layers))]), coin())),
        "flip": (2, lambda: (some(rng, names, 0.1, 0.5),)),
        "step": (4, lambda: ()),
        "zero_grad": (2, lambda: (coin(),)),
        "clip": (1, lambda: ()),
        "edit": (1, lambda: (rng.choice(names),)),
        "remember": (1, lambda: ()),
        "restore": (1, lambda: ()),
        "before_a_barrier": (1, lambda: (rng.randrange(ranks), routes(2, enclosing=()), coin())),
        "log": (2, lambda: (rng.randrange(ranks), some(rng, names, 0.1, 0.3))),
        "save": (1, lambda: (rng.randrange(ranks), coin())),
        "keep": (2, lambda: (by_rank(coin),)),
        "blend": (2, lambda: ()),
        "save_kept": (2, lambda: ()),
        "save_in_a_thread": (1, lambda: (rng.randrange(ranks),)),
        "watch_a_step": (1, lambda: (rng.randrange(ranks), rng.choice(names))),
        "write_safetensors": (1, lambda: (rng.randrange(ranks),)),
        "average_by_hand": (1, lambda: (some(rng, names, 0.3), coin())),
        "edit_entry": (1, lambda: (rng.choice(names),)),
        "draw_again": (1, lambda: (rng.choice(names), rng.randrange(100))),
        "fuse": (1, lambda: (by_rank(route),)),
        "replace_head": (1, lambda: (rng.randrange(100),)),
        "raise_in_forward": (1, lambda: (by_rank(lambda: route("raise")),)),
        "raise_in_backward": (1, lambda: (by_rank(lambda: route("fail")),)),
    }
    chosen = rng.choices(list(kinds), [weight for weight, _ in kinds.values()], k=rng.randint(5, 30))
    return Program(designs, [(kind, *kinds[kind][1]()) for kind in chosen], enclosing)


class Interpreter:
    """Whatever it decides, it decides from state that is the same on all ranks and on both sides."""

    def __init__(self, ctx, program: Program) -> None:
        self.ctx, self.program = ctx, program
        self.models = [build(ctx, design) for design in program.designs]
        self.parameters = [parameter for model in self.models for parameter in model.parameters()]
        self.optimizer = torch.optim.SGD(self.parameters, lr=0.05, momentum=0.9, weight_decay=0.01)
        self.graphs: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each loss, with its input.
        self.stale: list = []  # Graphs that can have no backward now, and are kept to be in the way.
        self.unreduced = False
        self.just_written = True
        self.states = None
        self.kept: dict[str, torch.Tensor] = {}  # Copies that this rank has made, whatever the others did.

    def run(self) -> None:
        for verb, *arguments in self.program.actions:
            getattr(self, verb)(*arguments)
        self.reduce()
        self.graphs, self.stale = [], []

    def named(self, name: str) -> torch.Tensor:
        return self.models[0].module.get_parameter(name)

    def graph(self, route: Route) -> tuple[torch.Tensor, torch.Tensor]:
        output = x = self.ctx.randn(3, WIDTH).requires_grad_(torch.is_grad_enabled())
        for model in self.models:
            output = model(output, route)
        return (output - 0.5).square().mean(), x

    def syncing(self, sync: bool) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for model in [] if sync else self.models:
            stack.enter_context(model.no_sync())
        return stack

    def reduce(self) -> None:
        if self.unreduced:
            self.ctx.backward(self.graph([])[0])
            self.unreduced = self.just_written = False

    def outdate(self) -> None:
        self.stale, self.graphs = self.stale[-1:] + self.graphs, []

    def after_reading_alone(self) -> None:
        """Between two edits, a read that only some ranks make must be inside `join()`."""
        if self.just_written and not self.ctx.plain:
            with self.models[0].join():
                pass

    # Actions

    def forward(self, routes: list[Route], penalized: list[str] | bool) -> None:
        loss, x = self.graph(routes[self.ctx.rank])
        if penalized:
            # Arithmetic on a frozen weight gives another shard, whose sum all ranks would have to ask for.
            weight = self.named(penalized[self.ctx.rank])
            loss = loss + (weight if weight.requires_grad else self.ctx.full(weight)).square().sum()
        self.ctx.record(loss)
        self.graphs.append((loss, x))
        self.just_written = False

    def backward(self, which: int, with_another: bool, retain: bool, sync: bool) -> None:
        if not self.graphs:
            return
        chosen = {(which + offset) % len(self.graphs) for offset in range(1 + with_another)}
        with self.syncing(sync):
            self.ctx.backward(sum(self.graphs[index][0] for index in chosen), retain_graph=retain)
        self.ctx.record([self.graphs[index][1].grad for index in chosen])
        self.graphs = [graph for index, graph in enumerate(self.graphs) if retain or index not in chosen]
        self.unreduced = not sync

    def differentiate(self, which: int, names: list[str], into_grad: bool) -> None:
        if not self.graphs or self.program.reentrant:
            return
        loss, _ = self.graphs[which % len(self.graphs)]
        asked = list({id(p): p for p in map(self.named, ["head.bias", *names]) if p.requires_grad}.values())
        if into_grad:
            self.ctx.backward(loss, inputs=asked, retain_graph=True)
            self.unreduced = False
        else:
            ignored = {id(self.named(name)) for name in self.program.designs[0].ignored}
            asked = [parameter for parameter in asked if id(parameter) not in ignored]
            self.ctx.record(self.ctx.grad(loss, asked, retain_graph=True, allow_unused=True))

    def penalize(self, routes: list[Route]) -> None:
        if not self.program.reentrant:
            loss, x = self.graph(routes[self.ctx.rank])
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            self.graphs.append((loss + slope.square().sum(), x))

    def forget(self, which: int) -> None:
        if self.graphs:
            del self.graphs[which % len(self.graphs)]

    def evaluate(self, routes: list[list[Route]], inference: bool, pinned: bool) -> None:
        pinning = sharded.gathered(self.models[0]) if pinned and not self.ctx.plain else contextlib.nullcontext()
        with pinning, torch.inference_mode() if inference else torch.no_grad():
            losses = [float(self.graph(route)[0]) for route in routes[self.ctx.rank]]
        self.ctx.record(losses)
        self.after_reading_alone()

    def look(self, names: list[list[str]]) -> None:
        self.ctx.record([self.named(name) for name in names[self.ctx.rank]])
        self.after_reading_alone()

    def uneven(self, batches: list[list[tuple[Route, bool]]]) -> None:
        if len(self.models) > 1:
            return
        self.reduce()
        own = batches[self.ctx.rank]
        with self.models[0].join():
            for number, (route, sync) in enumerate(own, start=1):
                with self.syncing(sync or number == len(own)):
                    self.ctx.backward(self.graph(route)[0])

    def set_mode(self, name: str, training: bool) -> None:
        self.outdate()  # A recomputation would see the new mode.
        self.models[0].module.get_submodule(name).train(training)

    def flip(self, names: list[str]) -> None:
        if self.program.enclosing or any(design.recomputed for design in self.program.designs):
            self.outdate()  # A recomputation would save other tensors.
        for name in names:
            self.named(name).requires_grad_(not self.named(name).requires_grad)

    def step(self) -> None:
        self.reduce()
        self.outdate()
        self.optimizer.step()
        self.just_written = True

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)
        self.unreduced = self.unreduced and not set_to_none

    def clip(self) -> None:
        self.reduce()
        self.ctx.record(float(torch.nn.utils.clip_grad_norm_(self.parameters, 0.3)))

    def edit(self, name: str) -> None:
        self.outdate()
        self.named(name).data.mul_(0.9)
        self.just_written = True

    def remember(self) -> None:
        self.states = [{name: value.clone() for name, value in model.state_dict().items()} for model in self.models]

    def restore(self) -> None:
        if self.states is not None:
            self.outdate()
            for model, state in zip(self.models, self.states, strict=True):
                model.load_state_dict(state)
            self.just_written = True

    # The habits of scripts that were written for DDP

    def is_mine(self, rank: int) -> bool:
        return self.ctx.rank == rank % self.ctx.world

    def before_a_barrier(self, rank: int, routes: list[Route], with_autograd: bool) -> None:
        if self.is_mine(rank):
            with torch.set_grad_enabled(with_autograd):
                self.ctx.record([self.graph(route)[0] for route in routes])
        dist.barrier()

    def log(self, rank: int, names: list[str]) -> None:
        self.reduce()
        for parameter in map(self.named, names) if self.is_mine(rank) else ():
            tensors = parameter.detach(), parameter.grad, self.optimizer.state.get(parameter, {}).get("momentum_buffer")
            self.ctx.record([(one * 2).abs().sum().item() for one in tensors if one is not None])
        self.meet()

    def save(self, rank: int, barrier: bool) -> None:
        if self.is_mine(rank):
            self.ctx.record(saved_and_loaded([self.models[0].state_dict(), self.optimizer.state_dict()["state"]]))
        dist.barrier() if barrier else self.meet()

    def keep(self, keepers: list[bool]) -> None:
        if keepers[self.ctx.rank]:
            self.kept = {name: value.detach().clone() for name, value in self.models[0].named_parameters()}

    def blend(self) -> None:
        weights = dict(self.models[0].named_parameters())
        for name in self.kept.keys() & weights.keys():
            self.kept[name].lerp_(weights[name].detach(), 0.25)

    def save_kept(self) -> None:
        self.ctx.record(saved_and_loaded(self.kept))
        self.meet()

    def save_in_a_thread(self, rank: int) -> None:
        if self.is_mine(rank):
            with ThreadPoolExecutor(1) as thread:
                self.ctx.record(thread.submit(saved_and_loaded, self.models[0].state_dict()).result())
        self.meet()

    def watch_a_step(self, rank: int, name: str) -> None:
        """A thread logs a weight meanwhile. It may see it before or after the step."""
        with ThreadPoolExecutor(1) as thread:
            weight = self.named(name).detach()
            logged = thread.submit(lambda: weight.norm().item() if self.is_mine(rank) else 0)
            self.step()
            assert logged.result() >= 0
        self.meet()

    def write_safetensors(self, rank: int) -> None:
        self.reduce()
        if self.is_mine(rank):
            gradients = {name: p.grad for name, p in self.models[0].named_parameters() if p.grad is not None}
            self.ctx.record(safetensors.torch.load(safetensors.torch.save(gradients)))
        self.meet()

    def meet(self) -> None:
        """The next action may be an edit in place, which would not wait for a rank that is still reading."""
        self.ctx.all_reduce(self.models[0], torch.zeros(()))

    def average_by_hand(self, names: list[str], weights: bool) -> None:
        self.reduce()
        self.outdate() if weights else None
        for parameter in map(self.named, names):
            if (tensor := parameter.data if weights else parameter.grad) is not None:
                dist.all_reduce(tensor)
                tensor /= self.ctx.world
        self.just_written |= weights

    def edit_entry(self, name: str) -> None:
        self.outdate()
        entry = self.models[0].state_dict()[name]
        self.ctx.record(entry.sum().item(), bool(entry.isnan().any()))
        entry.view(-1)[:1] = 0.25
        self.just_written = True

    def draw_again(self, name: str, seed: int) -> None:
        self.outdate()
        is_sharded = isinstance(self.named(name), sharded.Shard)
        generator = torch.Generator(self.ctx.device).manual_seed(seed + self.ctx.rank * is_sharded)
        self.named(name).data.normal_(std=0.3, generator=generator)
        self.just_written = True

    def fuse(self, routes: list[Route]) -> None:
        x = self.ctx.randn(3, WIDTH).requires_grad_()
        hidden = self.models[0](x, routes[self.ctx.rank])
        self.graphs.append((FusedLoss.apply(hidden, self.named("head.weight")), x))
        self.just_written = False

    def replace_head(self, seed: int) -> None:
        self.reduce()
        self.outdate()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.models[0].module.head = head = torch.nn.Linear(WIDTH, WIDTH)
        self.optimizer.add_param_group({"params": list(head.parameters())})
        self.parameters = [parameter for model in self.models for parameter in model.parameters()]
        self.graph([])

    def raise_in_forward(self, routes: list[Route]) -> None:
        with pytest.raises(Planted):
            self.graph(routes[self.ctx.rank])
        self.after_reading_alone()

    def raise_in_backward(self, routes: list[Route]) -> None:
        with pytest.raises(Planted):
            self.graph(routes[self.ctx.rank])[0].backward()
        self.zero_grad(set_to_none=True)
