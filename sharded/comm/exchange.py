"""Gather and reduce lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm.landings import Landings
from sharded.comm.pool import Pool
from sharded.comm.route import Item, Pack, Route
from sharded.comm.staging import Staging
from sharded.comm.transports import OneHost, Transport, Works, pad
from sharded.layout import Cut
from sharded.torch_internals import below_autograd

BROADCAST_BYTES = 32 * 2**20
_FORM = attrgetter("dtype", "is_cpu")
_FLAT = torch.contiguous_format
_WIDENED = {torch.float32: torch.bfloat16}
# Torch's kernel for copying a list of tensors lacks some of the other types.
_COPIED_TOGETHER = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

Copies = list[tuple[Tensor, Tensor]]  # Each target with its source.


class Transfer:
    """Communication in flight. It holds the buffers, which nothing may touch until `wait` has returned."""

    def __init__(self, transport: Transport, works: Works, finish: Callable[[], list[Tensor]]) -> None:
        self._transport, self._works = transport, works
        self.finish = finish  # Gives the results. Call it at most once, after `wait`.
        self.on_arrival: Callable[[], None] | None = None

    def wait(self, timeout: float) -> None:
        works, self._works = self._works, []
        self._transport.wait(works, timeout)
        arrived, self.on_arrival = self.on_arrival, None
        if arrived is not None:
            arrived()


class Exchange:
    """Communication among the ranks that share the rows of a model, on one device."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank, self.size, self.device = transport.rank, transport.size, transport.device
        self.pool = Pool(self.device)
        self.landings = Landings(transport.outboxes) if isinstance(transport, OneHost) else None
        self.staging: Staging | None = None  # Made when offloaded shards are first gathered.

    def route(self, items: Sequence[Item], units: Sequence[slice] = ()) -> Route:
        """`units` are for a gather that comes at every step: the spans of items that are released together."""
        route = Route(items, self.transport)
        route.roomy = bool(units)
        if units and self.landings is not None:
            route.shelves = self.landings.shelves_for(route, units)
        return route

    def release_buffers(self) -> None:
        self.pool.clear()
        if self.landings is not None:
            self.landings.clear()

    def gather(self, shards: Sequence[Tensor], route: Route) -> Transfer:
        """Start making each whole from this rank's rows, cast to its item's type. Each has a storage of its own.

        The rows are copied first, so they may be changed at once; offloaded ones after `staging.finish_reading()`.
        In a world of one, a whole that needs no cast is an alias of its shard.
        """
        if route.shelves and self.landings is not None:
            deliveries, wholes = self.landings.gather(shards, route.shelves)
            return Transfer(self.transport, deliveries, lambda: wholes)
        if self.device.type == "cpu" or not any(shard.is_cpu for shard in shards):
            return self._gather(shards, route)[0]
        self.staging = self.staging or Staging(self.device)
        (transfer, buffers), hand_over = self.staging.run(lambda: self._gather(shards, route))
        transfer.on_arrival = lambda: hand_over(buffers)
        return transfer  # type: ignore[no-any-return]

    def _gather(self, shards: Sequence[Tensor], route: Route) -> tuple[Transfer, list[Tensor]]:
        with below_autograd():
            wholes, buffers = [self._keep(shards[at], route.items[at]) for at in route.unsent], []
            copies: Copies = []
            take = self.pool.take_roomy if route.roomy else self.pool.take
            for at, own in zip(route.large, route.own_rows, strict=True):
                cut, dtype, _ = route.items[at]
                buffers.append(take(cut.piece * self.size, dtype))
                wholes.append(buffers[-1].as_strided(cut.shape, cut.strides))
                copies.append((buffers[-1].as_strided(*own), shards[at]))
            for pack in route.packs:
                buffers.append(self._pack_rows([shards[at] for at in pack.positions], pack, copies))
            self._copy(copies)
            works = self.transport.gather(buffers) if buffers else []

        def finish() -> list[Tensor]:
            with below_autograd():
                for pack, buffer in zip(route.packs, buffers[len(route.large) :], strict=True):
                    parts = _unpack(buffer.view(self.size, -1), pack.pieces)
                    wholes.extend(map(Tensor.as_strided, parts, pack.shapes, pack.strides))
            return route.in_order(wholes)

        return Transfer(self.transport, works, finish), [*buffers, *wholes]

    def reduce(self, wholes: Sequence[Tensor | None], route: Route) -> Transfer:
        """Start averaging whole tensors (None: zeros), to get this rank's rows of each. The inputs are only read."""
        items = route.items
        with below_autograd():
            # Every rank holds a scalar, and must get the very same sum.
            terms = (self._term(wholes[at], items[at].cut, items[at].sum_type) for at in route.unsent)
            unsent = [term.clone(memory_format=_FLAT).view(-1) for term in terms]
            copies: Copies = []
            buffers = [self._flat_term(wholes[at], items[at], copies) for at in route.large]
            self._copy(copies)
            buffers += [self._pack([wholes[at] for at in pack.positions], pack) for pack in route.packs]
            works, means = self.transport.reduce(buffers, route.sums, self.pool)
            works += [work for flat in unsent if flat.numel() for work in self.transport.all_reduce(flat)]

        def finish() -> list[Tensor]:
            with below_autograd():
                totals = [flat.div_(self.size) if self.size > 1 else flat for flat in unsent] + means()
                cuts = [items[at].cut for at in (*route.unsent, *route.large)]
                rows = [
                    one.as_strided(c.local_shape(self.rank), c.strides) for c, one in zip(cuts, totals, strict=False)
                ]
                for pack, total in zip(route.packs, totals[len(cuts) :], strict=True):
                    rows += map(total.as_strided, pack.local_shapes, pack.strides, pack.offsets)
            return route.in_order(rows)

        return Transfer(self.transport, works, finish)

    def _copy(self, copies: Copies) -> None:
        """One call for each pair of types. On a GPU, launching a copy can take longer than the copy."""
        kinds: dict[tuple[torch.dtype, torch.dtype], Copies] = {}
        for target, source in copies:
            kinds.setdefault((target.dtype, source.dtype), []).append((target, source))
        non_blocking = self.device.type != "cpu"
        for types, pairs in kinds.items():
            if len(pairs) > 1 and _COPIED_TOGETHER.issuperset(types):
                torch_internals.copy_each(*zip(*pairs, strict=True), non_blocking)
            else:
                for target, source in pairs:
                    target.copy_(source, non_blocking)

    def _pack_rows(self, shards: list[Tensor], pack: Pack, copies: Copies) -> Tensor:
        """A buffer with this rank's row filled in, once the `copies` are made."""
        buffer = self.pool.take(pack.piece * self.size, pack.dtype)
        if pack.plain and set(map(_FORM, shards)) == {_FORM(buffer)}:
            for span, geometry in pack.stacks:
                torch.cat(shards[span], out=buffer.as_strided(*geometry))
        else:  # On a GPU, `cat` would launch a kernel for each tensor that it casts.
            flat = torch_internals.concatenate_flat(shards if pack.plain else list(map(_as_piece, shards, pack.cuts)))
            copies.append((buffer.narrow(0, self.rank * pack.piece, pack.piece), flat))
        return buffer

    def _pack(self, wholes: list[Any], pack: Pack) -> Tensor:
        # Packing casts bfloat16 by itself, which spares a whole copy of each gradient in float32.
        forms = {whole is not None and (whole.dtype, whole.device, whole.is_neg()) for whole in wholes}
        ready = [{(dtype, self.device, False)} for dtype in (pack.dtype, _WIDENED.get(pack.dtype))]
        if forms not in ready or pack.permuted or pack.dtype.is_complex:
            wholes = [self._term(whole, cut, pack.dtype) for whole, cut in zip(wholes, pack.cuts, strict=True)]
        buffer = self.pool.take(pack.piece * self.size, pack.dtype)
        torch_internals.pack_by_rank(wholes, self.size, buffer.view(self.size, -1))
        return buffer

    def _keep(self, shard: Tensor, item: Item) -> Tensor:
        cut, dtype, _ = item
        as_it_is = shard.dtype == dtype and shard.device == self.device and shard.stride() == cut.strides
        if self.size == 1 and as_it_is and not shard.storage_offset():
            return shard.data
        whole = torch.empty_strided(cut.shape, cut.strides, dtype=dtype, device=self.device)
        return whole.copy_(shard, non_blocking=self.device.type != "cpu") if cut.numel else whole

    def _flat_term(self, whole: Tensor | None, item: Item, copies: Copies) -> Tensor:
        """A large tensor's term, once the `copies` are made."""
        cut, dtype, _ = item
        if whole is None or whole.dtype == dtype:
            return self._term(whole, cut, dtype).contiguous().view(-1)
        flat = torch.empty(cut.numel, dtype=dtype, device=self.device)
        copies.append((flat.as_strided(cut.shape, cut.strides), whole))
        return flat

    def _term(self, whole: Tensor | None, cut: Cut, dtype: torch.dtype) -> Tensor:
        """What this rank adds to a sum, with its dimensions in the order of the shard's memory."""
        if whole is None:
            return self.pool.take(cut.numel, dtype).zero_().view(cut.shape)
        if whole.dtype != dtype or whole.device != self.device:
            whole = whole.to(self.device, dtype)
        if dtype.is_complex or whole.is_neg():
            whole = whole.resolve_conj().resolve_neg()
        return whole.permute(cut.order) if cut.channels_last else whole


def _as_piece(shard: Tensor, cut: Cut) -> Tensor:
    return shard if cut.even and not cut.channels_last else pad(cut.flatten(shard), cut.piece)


def _unpack(pack: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    if pack.is_cpu:
        return torch.split_with_sizes_copy(pack, sizes, dim=1)  # type: ignore[func-returns-value, return-value]
    # Only the form with `out` is a single kernel.
    parts = [pack.new_empty((pack.shape[0], size)) for size in sizes]
    torch.split_with_sizes_copy(pack, sizes, dim=1, out=parts)
    return parts


def in_bundles(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group tensors by type into bundles of bounded size, for one collective each."""
    bundles: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        size = tensor.numel() * tensor.element_size()
        bundle, filled = filling.get(tensor.dtype, ([], 0))
        if not bundle or filled + size > BROADCAST_BYTES:
            bundle, filled = [], 0
            bundles.append(bundle)
        bundle.append(tensor)
        filling[tensor.dtype] = bundle, filled + size
    return bundles
