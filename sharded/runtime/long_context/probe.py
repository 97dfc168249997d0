"""Trying whether a model gives the same results for a short sequence when its tokens are split.

A layer that mixes tokens outside attention would be wrong in silence, and no loss curve shows it. The trials are:

- With attention cut off, one token's output must have a gradient of exactly zero for all other tokens. Rounding cannot
  hide a weak layer from that, or make a sound one fail.
- With attention cut off, the tokens in reverse order must give each the same queries, keys, values and outputs. That
  shows what depends on a token's place. The two runs use the same kernels, so this trial is sharp in 16 bits too.
- A sequence so short that nearly every token lies at a rank's edge runs whole and split. The weights' gradients are
  compared too, since a layer that starts at zero shows only there.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sharded import rng
from sharded.errors import DesyncError, ShardedError
from sharded.runtime.long_context.group import Group
from sharded.runtime.long_context.split import Apart, Split
from sharded.tensor import Shard
from sharded.torch_internals import without_torch_function

R = TypeVar("R")
Run = Callable[[Split | None], list[Tensor]]  # Calls the model with the short sequence, split or whole.

# By the bytes of the narrowest type in use: how far outputs and gradients may differ, as shares of their norms. The two
# runs use other kernels, float32 may mean TF32, and in 16 bits a router may choose another expert for a few tokens.
_TOLERANCES = {8: (1e-4, 1e-3), 4: (1e-2, 1e-1), 2: (0.2, 0.6)}
# A gradient that is so much smaller than the largest is rounding noise, as that of a bias on the keys is.
_NOISE = {8: 1e-6, 4: 1e-4, 2: 1e-2}
# In reverse order, a typical token may differ by this share, plus so many times what it did in the layers before.
# Rounding grows from layer to layer, while a dependence on the place comes all at once.
_REVERSED_TOLERANCE, _REVERSED_GROWTH = 0.02, 4


class Result(NamedTuple):
    outputs: list[Tensor]
    gradients: dict[str, Tensor | None]  # This rank's rows.


class Probe:
    """All ranks of the group do this together. With `gradients`, which are averaged, all ranks of the job do."""

    def __init__(self, group: Group, module: nn.Module, length: int, gradients: bool) -> None:
        self._group, self._module, self._length = group, module, length
        self._params = {name: one for name, one in module.named_parameters() if gradients and one.requires_grad}

    def whole(self, run: Run) -> Result:
        try:
            return self._result(run, None)
        except RuntimeError as error:
            if not self._params or isinstance(error, (ShardedError, torch.OutOfMemoryError)):
                raise
        self._params = {}  # Not every backward can return its gradients. A reentrant checkpoint's cannot.
        return self._result(run, None)

    def tried(self, work: Callable[[], R]) -> R:
        """Any other trial call of the model."""
        with self._as_a_trial(), torch.no_grad():
            return work()

    def mixing(self, run: Run, length: int, inputs: Sequence[Tensor] = ()) -> str | None:
        """The first trial. Gradients are taken for the `inputs` of `run`, and for what its embeddings return."""
        if torch.is_inference_mode_enabled():
            return None
        sources, problem, middle = [one.requires_grad_() for one in inputs], None, length // 2

        def as_a_source(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, Tensor) or output.dim() < 3 or output.shape[1] != length:
                return None
            sources.append(output.detach().requires_grad_())
            return sources[-1].clone()

        with self._as_a_trial(), torch.enable_grad(), contextlib.ExitStack() as hooks:
            for module in self._module.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(as_a_source))
            try:
                outputs = [one[:, middle] for one in run(Apart(self._group, length)) if one.requires_grad]
                grads = torch.autograd.grad(_total(outputs), sources, allow_unused=True) if outputs and sources else ()
            except (DesyncError, torch.OutOfMemoryError):
                raise
            except Exception:
                grads = ()  # The last trial says what it raises, if it does so too.
        for grad in (one for one in grads if one is not None):
            if (grad[:, :middle].abs() > 0).any() or (grad[:, middle + 1 :].abs() > 0).any():
                problem = "a token's output depends on other tokens even without attention"
        return self._agreed(problem)

    def placing(self, run: Run, length: int) -> str | None:
        """The second trial."""
        seen = []
        with self._as_a_trial(), torch.no_grad():
            try:
                for apart in Apart(self._group, length), Apart(self._group, length, is_reversed=True):
                    outputs = [one for one in run(apart) if one.is_floating_point()]
                    seen.append(apart.seen + outputs)
                problem = _compare_places(*seen)
            except (DesyncError, torch.OutOfMemoryError):
                raise
            except Exception:
                problem = None  # The last trial says what it raises, if it does so too.
        return self._agreed(problem)

    def _agreed(self, problem: str | None) -> str | None:
        said: dict[Any, int] = self._group.meet(("probe", problem or ""))
        involved = self._group.model.coordinator.everyone if self._params else self._group.bits
        return (
            max((one[1] for one, ranks in said.items() if ranks & involved and one[0] == "probe"), default=None) or None
        )

    def difference(self, run: Run, whole: Result) -> str | None:
        """The last trial: how the split run differs, if it does. All ranks that take part give one answer."""
        split = Split(self._group, self._length)
        try:
            result = self._result(run, split)
        except (DesyncError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"the split call raises {error!r:.400}"
        width = self._narrowest(whole.outputs)
        problem = _compare_outputs(result.outputs, whole.outputs, _TOLERANCES[width][0])
        problem = self._agreed(problem) or self._compare_gradients(result, whole, width)
        return problem and problem + ("" if split.layers else ", and no attention layer has exchanged its tokens")

    def _result(self, run: Run, split: Split | None) -> Result:
        with self._as_a_trial(), torch.set_grad_enabled(bool(self._params)):
            outputs = [one for one in run(split) if one.is_floating_point()]
            gradients: Any = [None] * len(self._params)
            if terms := [one for one in outputs if one.requires_grad]:
                gradients = self._averaged_gradients(_total(terms))
        rows = [one.to_local() if isinstance(one, Shard) else one for one in gradients]
        return Result([one.detach() for one in outputs], dict(zip(self._params, rows, strict=True)))

    def _averaged_gradients(self, total: Tensor) -> list[Tensor | None]:
        """Inside a call of the model, `torch.autograd.grad` would give this rank's own, and all of them whole."""
        params = list(self._params.values())

        def run() -> Any:
            with without_torch_function():
                return torch.autograd.grad(total, params, allow_unused=True)

        return self._group.model.differentiate(params, run)

    @contextlib.contextmanager
    def _as_a_trial(self) -> Iterator[None]:
        """Without dropout or compilation, and in passes of its own, so that it stays out of the training's plan."""
        model, modes = self._group.model, {module: module.training for module in self._module.modules()}
        state = rng.capture(model.placement.device)
        model.coordinator.close()
        try:
            for module in modes:
                module.training = False
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            rng.restore(state, model.placement.device)
        model.coordinator.close()

    def _narrowest(self, outputs: list[Tensor]) -> int:
        model, device = self._group.model, self._group.model.placement.device_type
        types = [one.dtype for one in outputs] + [kind for unit in model.units for kind in unit.compute_types]
        widths = [kind.itemsize if kind.is_floating_point else 2 for kind in types]  # Quantized layers compute narrow.
        is_narrow = torch.is_autocast_enabled(device) or torch.get_float32_matmul_precision() == "medium"
        return 2 if is_narrow else max(min(widths, default=4), 2)

    def _compare_gradients(self, split: Result, whole: Result, width: int) -> str | None:
        if not self._params:
            return None
        own = [_squares(split.gradients[name], whole.gradients[name]) for name in self._params]
        coordinator = self._group.model.coordinator
        coordinator.together("the first call under context_parallel=")
        squares = coordinator.combine(own, _added)
        floor = _NOISE[width] * math.sqrt(max(norm for _, norm in squares))
        shares = [math.sqrt(gap) / (math.sqrt(norm) + floor) if gap else 0.0 for gap, norm in squares]
        share, name = max(zip(shares, self._params, strict=True))
        # In 16 bits a deep mixture may magnify rounding in all gradients. A layer that starts at zero stands out.
        tolerance = max(_TOLERANCES[width][1], 4 * statistics.median(shares) if width == 2 else 0)
        return f"the gradient of {name} differs by {100 * share:.3g}%" if share > tolerance else None


def _total(outputs: list[Tensor]) -> Tensor:
    """A sum with fixed weights. A plain sum of normalized outputs would have no gradient."""
    flat = torch.cat([one.float().flatten() for one in outputs])
    return (flat * torch.arange(len(flat), dtype=torch.float32, device=flat.device).mul(2.4).cos()).sum()


def _squares(actual: Tensor | None, expected: Tensor | None) -> list[float]:
    """The squared norms of the difference, and of the larger. Zeros if the plain model itself has overflowed."""
    norms = [0.0 if one is None else float(torch.linalg.vector_norm(one.float())) for one in (actual, expected)]
    if not math.isfinite(norms[1]):
        return [0.0, 0.0]
    if not math.isfinite(norms[0]):
        return [norms[1] ** 2 + 1] * 2
    gap = max(norms) if actual is None or expected is None else float(torch.dist(actual.float(), expected.float()))
    return [gap**2, max(norms) ** 2]


def _added(lists: list[list[list[float]]]) -> list[list[float]]:
    return [[sum(values) for values in zip(*pairs, strict=True)] for pairs in zip(*lists, strict=True)]


def _compare_places(in_order: list[Tensor], in_reverse: list[Tensor]) -> str | None:
    """By the median token, since rounding may lead a router to choose another expert for a few."""
    most = 0.0
    for pair in zip(in_order, in_reverse, strict=True):
        expected, actual = (one.float().reshape(one.shape[0] * one.shape[1], -1) for one in pair)
        gap, norm = float((actual - expected).norm(dim=1).median()), float(expected.norm(dim=1).mean())
        share = gap / norm if norm else 0.0
        if share > _REVERSED_TOLERANCE + _REVERSED_GROWTH * most:
            return f"a token's values change by {100 * share:.3g}% with its place among the tokens that a rank is given"
        most = max(most, share)
    return None


def _compare_outputs(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> str | None:
    if [one.shape for one in actual] != [one.shape for one in expected]:
        return "the split outputs have other shapes"
    for gap, norm in map(_squares, actual, expected):
        if gap > tolerance**2 * norm:
            return f"the split outputs differ by {100 * math.sqrt(gap / norm):.3g}%"
    return None
