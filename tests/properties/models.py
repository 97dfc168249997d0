"""Random models. A model's forward follows a route that it is handed, so each rank can take another way through it."""

from __future__ import annotations

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sharded

WIDTH = 5

# A route is a list of moves: (verb, layer), or (verb, route) for the verbs that enclose others.
Route = list[tuple]
ENCLOSING = ("checkpoint", "reentrant", "no_grad")


class Planted(Exception):
    """The error that a program raises on purpose, and catches."""


@dataclass
class Design:
    """All that makes one model. Parameters and modules are given by name."""

    hidden: list[int]  # Of each layer.
    shared: list[tuple[int, int]]  # The first layer takes the second's `mix` weight.
    frozen: list[str]
    ignored: list[str]
    units: list[str] | None
    recomputed: list[str]


class Layer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Dropout(0.2), nn.Linear(hidden, WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.cube = nn.Parameter(torch.randn(1, hidden, WIDTH))
        self.unused = nn.Parameter(torch.randn(hidden))

    def forward(self, x, short=False):
        if short:
            return x * self.gain
        return torch.tanh(self.mix(x) + self.mlp(x) * self.gain + x * self.cube[0, -1] + self.empty.sum())


class FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise Planted


class Network(nn.Module):
    """Every route ends in `head`, which always trains: a rank whose loss reaches no weight would skip the backward."""

    def __init__(self, design: Design, recomputing: bool) -> None:
        super().__init__()
        self.recomputing = recomputing
        self.layers = nn.ModuleList(Layer(hidden) for hidden in design.hidden)
        self.head = nn.Linear(WIDTH, WIDTH)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in design.frozen)
        for taker, giver in design.shared:
            self.layers[taker].mix.weight = self.layers[giver].mix.weight

    def forward(self, x, route):
        return self.head(self.follow(x, route))

    def follow(self, x, route):
        for verb, what in route:
            x = self.enclose(verb, x, what) if verb in ENCLOSING else self.move(verb, x, self.layers[what])
        return x

    def move(self, verb, x, layer):
        if verb == "raise":
            raise Planted
        if verb == "fail":
            return FailInBackward.apply(x)
        if verb == "read":
            return torch.tanh(F.linear(x, layer.mix.weight.t()))
        if verb == "inner":
            return x + layer.mlp(x)
        if verb == "waste":
            layer(x)
            return x
        return layer(x, short=verb == "short")

    def enclose(self, verb, x, route):
        if verb == "no_grad":
            with torch.no_grad():
                constant = self.follow(x, route)
            return x + constant
        if not self.recomputing:
            return self.follow(x, route).sin()
        return checkpoint(lambda x: self.follow(x, route).sin(), x, use_reentrant=verb == "reentrant")


def build(ctx, design: Design) -> nn.Module:
    """The wrapped model. The plain side recomputes nothing, so that a fault in recomputation cannot hide in both."""
    network = Network(design, recomputing=not ctx.plain)
    for name in [] if ctx.plain else design.recomputed:
        sharded.recompute(network.get_submodule(name))
    ignored = {id(network.get_parameter(name)) for name in design.ignored}
    ignore = (lambda name, thing: id(thing) in ignored) if ignored else None
    return ctx.wrap(network, units=design.units, ignore=ignore)


def parameter_names(layers: int) -> list[str]:
    own = ["mlp.0.weight", "mlp.0.bias", "mlp.3.weight", "mlp.3.bias", "mix.weight", "gain", "empty", "cube", "unused"]
    return [f"layers.{index}.{name}" for index in range(layers) for name in own]


def some(rng: random.Random, things: list, *shares: float) -> list:
    """Each of `things` with a chance that is one of `shares`."""
    share = rng.choice(shares)
    return [thing for thing in things if rng.random() < share]


def draw_design(rng: random.Random) -> Design:
    count = rng.randint(1, 4)
    names = parameter_names(count)
    modules = [f"layers.{index}{part}" for index in range(count) for part in ("", ".mlp", ".mix", ".mlp.0")]
    wholly_frozen = tuple(f"layers.{index}." for index in some(rng, list(range(count)), 0, 0.4))
    return Design(
        hidden=[rng.choice([1, 2, 3, 6, 7]) for _ in range(count)],
        shared=[(rng.randrange(count), rng.randrange(count)) for _ in range(rng.choice([0, 0, 1, 2]))],
        frozen=some(rng, names, 0, 0.3) + [name for name in names if name.startswith(wholly_frozen)],
        ignored=some(rng, names, 0, 0, 0, 0.1),
        units=rng.choice([None, modules[::4], some(rng, [*modules, "head"], 0.3, 0.7) or None]),
        recomputed=some(rng, modules, 0, 0, 0.3),
    )


def draw_route(rng: random.Random, layers: int, enclosing: tuple[str, ...], depth: int = 0) -> Route:
    route: Route = []
    for _ in range(rng.randint(0, 4 - depth)):
        if enclosing and depth < 2 and rng.random() < 0.25:
            verb = rng.choice(enclosing)
            # torch warns of a reentrant checkpoint whose input needs no gradient.
            inside = tuple(other for other in enclosing if other != "reentrant" or verb == "checkpoint")
            route.append((verb, draw_route(rng, layers, inside, depth + 1)))
        else:
            route.append((rng.choice(["call"] * 5 + ["short", "read", "inner", "waste"]), rng.randrange(layers)))
    return route
