"""The shard type, and its views."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from multiprocessing.context import get_spawning_popen
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.coordinator.alone import Copy, Fetched, Recipe
from sharded.errors import DesyncError, ShardedError
from sharded.layout import Cut
from sharded.tensor import agreement, host_copies, joint_reads, rules, versions
from sharded.tensor.base import ActsAsWhole, ShardBase, ViewBase
from sharded.tensor.placement import Placement
from sharded.tensor.spec import Spec
from sharded.tensor.versions import AliasState, Change, Owner
from sharded.torch_internals import make_wrapper

S = TypeVar("S", bound="Shard")
_STRIDED = torch.strided


@torch_internals.never_compiled
def _dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return rules.apply_rules(func, args, kwargs or {})


class Shard(ShardBase):
    """This rank's rows of a tensor, with the shape of the whole tensor and the same results from every operator.

    Example:
        weight = next(model.parameters())
        assert isinstance(weight, sharded.Shard)
        print(weight.shape, weight.to_local().shape, weight.norm())
    """

    def __new__(cls: type[S], local: Tensor, spec: Spec, alias_state: AliasState | None = None) -> S:
        # The arguments are positional, since keywords take a third longer and this runs for every gradient.
        self: S = make_wrapper(cls, spec.shape, spec.strides, None, None, local.dtype, _STRIDED, local.device)
        self.local, self.spec, self.alias_state = local, spec, alias_state or AliasState()
        return self

    @staticmethod
    def make(local: Tensor, spec: Spec, alias_state: AliasState | None = None) -> Shard:
        return Shard(local, spec, alias_state)

    def make_view(self, view_fn: Callable[[Tensor], Tensor], meta_view: Tensor) -> ShardView:
        return ShardView(self, view_fn, meta_view)

    __torch_dispatch__: Any = classmethod(_dispatch)

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_internals.without_torch_function():
            result = rules.try_fast_path(func, args, kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result

    # Optimizers read these of every shard at every step. This spares them the detour through `__torch_function__`.
    dtype = property(attrgetter("local.dtype"))
    device = property(attrgetter("local.device"))
    is_sparse = False

    @property
    def placement(self) -> Placement:
        return self.spec.placement

    @property
    def rows(self) -> range:
        """The rows that this rank holds: of dimension 0, or of the first few as one if the cut is deep."""
        spec = self.spec
        rows = spec.cut.rows(spec.placement.rank)
        start = rows.start if spec.part is None else spec.boxes()[0].offsets[0]
        return range(start, start + len(rows))

    def to_local(self) -> Tensor:
        """This rank's rows, as a plain tensor that shares their memory. Every rank holds all of a scalar."""
        self.require_reduced("to_local")
        if (owner := self.owner()) is not None:
            owner.note_alias(self.alias_state.index)
        versions.forget_value(self)
        return self.local.detach()

    def full_tensor(self) -> Tensor:
        return self._whole(self.spec.static)

    def _whole(self, static: bool) -> Tensor:
        self.require_reduced("full_tensor")
        spec = self.spec
        if self._is_all_here() or self._is_current_weight():  # The other ranks serve a weight without asking for it.
            return self.read_alone()
        if joint_reads.meet_to_read(f"the whole {list(spec.shape)} {self.local.dtype} value", [self], static):
            return spec.placement.coordinator.run(spec.gather(self.local)).to(self.local.device)
        return self.read_alone()

    def read_alone(self) -> Tensor:
        model, door = self.owner(), self.spec.placement.coordinator.door
        if model is not None and door.is_open() and isinstance(versions.describe(self), Fetched):
            return model.gather_detached(self.alias_state.index)  # The others serve it on the device, if they can.
        return self.read_without_gather()

    def read_without_gather(self) -> Tensor:
        """The whole, from the other ranks' service threads. Any thread may call this."""
        coordinator = self.spec.placement.coordinator
        if self._is_all_here():
            return self.local.clone()
        if isinstance(described := versions.describe(self), Copy):
            return coordinator.reader.read_copy(described, coordinator.timeout)
        return coordinator.reader.read(lambda: [self.as_fetched()], coordinator.timeout)[0].to(self.local.device)

    def as_fetched(self) -> Fetched:
        """The name under which the ranks hold this weight, gradient or optimizer state now."""
        described = versions.describe(self)
        if not isinstance(described, Fetched):
            raise DesyncError(
                f"This thread cannot read a shard that was made from {self.spec.name}, since that is being changed, "
                "or has no name on the other ranks. Take sharded.full of it in the training loop, on every rank."
            )
        return described

    def _is_all_here(self) -> bool:
        return not self.spec.shape or (self.spec.placement.size == 1 and self.spec.part is None)

    def _is_current_weight(self) -> bool:
        """Not so an alias from before `p.data = t`, which still has the old rows."""
        return (model := self.owner()) is not None and model.params[self.alias_state.index].local is self.local

    def whole_on_host(self) -> Tensor:
        """For saving. Aliases, such as the entries for a tied weight, get one storage for as long as it is held."""
        self.require_reduced("pickle")
        spec, key = self.spec, self._which_value() if self._is_current_weight() else None
        if key is not None and (storage := spec.placement.on_host.get(key)) is not None:
            return torch.empty(0, dtype=self.local.dtype, device="cpu").set_(storage, 0, spec.shape, spec.strides)
        with torch.no_grad():
            value = self._whole(static=False)
        whole = torch.empty_strided(spec.shape, spec.strides, dtype=value.dtype, device="cpu").copy_(value)
        if key is not None:
            spec.placement.on_host[key] = whole.untyped_storage()
        if (child := get_spawning_popen()) is not None:  # It inherits the memory's descriptor only after the pickling.
            vars(child).setdefault("sharded_wholes", []).append(whole)
        return whole

    def _which_value(self) -> Hashable:
        described = versions.describe(self)
        value = versions.digest_of_value(self, described)
        return id(self.alias_state), self.alias_state.edits, value, versions.local_edits_of(self.local)

    def storage(self) -> Any:
        """That of a host copy. Libraries ask for it once `untyped_storage()` has turned out to have no memory."""
        if (whole := host_copies.find(self, self._which_value())) is None:
            host_copies.add(self, whole := self.whole_on_host(), self._which_value())
        return whole.untyped_storage()

    def data_ptr(self) -> int:
        whole = host_copies.find(self)
        return host_copies.NullAddress(id(self.alias_state)) if whole is None else whole.data_ptr()

    def with_local(self, local: Tensor) -> Shard:
        """A shard that is cut like this one, and holds `local` as its rows."""
        expected = self.spec.cut.local_shape(self.spec.placement.rank)
        if local.shape != expected:
            raise ValueError(f"This rank's rows of {self.spec.name} are {list(expected)}, not {list(local.shape)}.")
        return Shard(local, self.spec)

    def as_shard(self, value: Tensor) -> Shard:
        """`value`, which has this shape, as a shard cut like this one."""
        if isinstance(value, Shard) and value.spec.layout_key is self.spec.layout_key:
            return value
        if tuple(value.shape) != self.spec.shape:
            raise ShardedError(
                f"{self.spec.name} is {list(self.spec.shape)}, and cannot take a tensor of {list(value.shape)}. "
                "Give it a tensor of its own shape."
            )
        whole = value.detach().full_tensor() if isinstance(value, ActsAsWhole) else value  # type: ignore[attr-defined]
        return Shard(self.spec.copy_rows(whole, self.local.device), self.spec)

    def owner(self) -> Owner | None:
        return None if self.alias_state.owner is None else self.alias_state.owner()

    @property
    def data(self) -> Tensor:
        alias: Shard = self.alias()
        alias.tracked = False
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Shard) and value.local is self.local:
            return
        stays_on_host = self._belongs_to_offloaded_model()
        if stays_on_host and isinstance(value, Shard) and self._is_moved_to(value):
            return  # `model.to(device)`, which changes nothing on a plain model that is there already.
        is_reshaped = value.shape != self.spec.shape and self.spec.part is None
        shard, change = self._as_new_data(value, is_reshaped)
        if stays_on_host and not (shard.local.is_cpu and shard.local.is_pinned()):
            shard = Shard(shard.spec.copy_to_local(shard.local, self.local.device), shard.spec)
        owner, state = self.owner(), self.alias_state
        with versions.writing([self], change, tracked=False, replaces=True):
            if is_reshaped and state.owner is not None:
                self.grad = None
            if state.unreduced is not None and not state.unreduced.is_meta and shard.local.dtype != self.local.dtype:
                state.unreduced = state.unreduced.to(shard.local.dtype)
            with torch_internals.without_torch_function():
                Tensor.data.__set__(self, shard.alias())  # type: ignore[attr-defined]
            # `detach` makes a second tensor on the same memory, so that the model can detect `value` as an alias
            # through which the rows may be edited.
            self.local, self.spec = shard.local.detach(), self.spec.recut(shard.spec.cut)
            if owner is not None:
                owner.after_conversion(state.index)
        if owner is not None and type(value) in (Tensor, torch.nn.Parameter):
            owner.note_whole(state.index, value)

    def _as_new_data(self, value: Tensor, is_reshaped: bool) -> tuple[Shard, Change]:
        if isinstance(value, Shard) and not is_reshaped:
            shard = self.as_shard(value)
            if self.spec.placement.coordinator.world.alone or not versions.follows_derivations(self):
                return shard, versions.edit_of("data", [shard])
            return shard, versions.derivation_of("data", Tensor.clone, [shard], {}, shard)
        whole = value.detach().full_tensor() if isinstance(value, ActsAsWhole) else value  # type: ignore[attr-defined]
        whole, is_agreed = agreement.agreed(self, whole)
        change = versions.given_whole(self, whole, is_agreed)
        if not is_reshaped:
            return self.as_shard(whole), change
        spec = self.spec.recut(Cut.of(whole, self.spec.cut.size))
        return Shard(spec.copy_rows(whole, self.local.device), spec), change

    def _is_moved_to(self, other: Shard) -> bool:
        """Whether `other` is known to be what `self.to(device)` would give now."""
        copy, original = versions.describe(other), versions.describe(self)
        recipe = copy.recipe if isinstance(copy, Copy) else None
        if not isinstance(recipe, Recipe) or recipe.func is not torch.ops.aten._to_copy.default:
            return False
        is_alike = other.spec is self.spec and other.local.dtype is self.local.dtype
        return is_alike and isinstance(original, Fetched) and recipe.args[0] == original

    def _belongs_to_offloaded_model(self) -> bool:
        """As a weight or as a gradient."""
        reference = self.alias_state.owner or self.alias_state.gradient_of
        model = None if reference is None else reference()
        return model is not None and model.has_shards_on_host() and self.spec.placement.copy_stream is not None

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    def share_memory_(self) -> Shard:
        self.local.share_memory_()
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        rows, placement = self.rows, self.spec.placement
        return (
            f"{type(self).__name__}(shape={list(self.spec.shape)}, rows {rows.start}:{rows.stop} "
            f"on rank {placement.rank} of {placement.size}, local={self.local!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.require_reduced("deepcopy")
        return memo.setdefault(id(self), self.detach().clone())

    def new_empty(self, *size: Any, **options: Any) -> Tensor:
        """With this shape and on the host, the result is a shard, as from `empty_like`. See `staging.py`."""
        if size != (self.spec.shape,) or options != {"device": "cpu"}:
            return super().new_empty(*size, **options)
        self.require_reduced("new_empty")
        self.alias_state.has_blank = True
        return Shard(torch.empty_like(self.local, device="cpu"), self.spec)

    # The three methods by which torch.distributed.checkpoint saves and loads a tensor subclass. That package is slow to
    # import, so they import it when called.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in self.spec.boxes()]

    def __create_write_items__(self, name: str, value: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        about = TensorProperties.create_from_tensor(self.local), torch.Size(self.spec.shape)
        return [
            WriteItem(MetadataIndex(name, one.offsets), WriteItemType.SHARD, tensor_data=TensorWriteData(one, *about))
            for one in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        views = self.spec.in_boxes(self.to_local())
        return views[[box.offsets for box in self.spec.boxes()].index(tuple(index.offset)) if views[1:] else 0]


class ShardView(ViewBase):
    """A view of a shard that is not itself cut into rows, such as `p[0]`, `p.T` or `p.view(-1)`."""

    def __new__(cls, source: ShardBase, view_fn: Callable[[Tensor], Tensor], meta_view: Tensor) -> ShardView:
        geometry = meta_view.shape, meta_view.stride(), int(meta_view.storage_offset())
        with torch.inference_mode(source.local.is_inference()):
            self: ShardView = make_wrapper(cls, *geometry, dtype=meta_view.dtype, device=source.local.device)
        torch_internals.copy_conj_and_neg_bits(meta_view, self)
        self.source, self.view_fn, self.meta_view = source, view_fn, meta_view
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    __torch_dispatch__: Any = classmethod(_dispatch)

    @property
    def data(self) -> Tensor:
        source: Any = self.source.data
        return ShardView(source, self.view_fn, self.meta_view)

    @data.setter
    def data(self, value: Tensor) -> None:
        raise AttributeError("A view of a shard cannot be given other data. Use copy_() to change its values.")

    def storage(self) -> Any:
        return self.source.storage()  # type: ignore[no-untyped-call]

    def data_ptr(self) -> int:
        whole, offset = host_copies.find(self.source), int(self.meta_view.storage_offset()) * self.meta_view.itemsize
        return (
            host_copies.NullAddress(id(self.source.alias_state), offset) if whole is None else whole.data_ptr() + offset
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"ShardView(shape={list(self.meta_view.shape)}, of {self.source.spec.name}; sharded.full() gives its value)"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        source: Any = self.source
        return self.view_fn(source.whole_on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return ShardView(copy.deepcopy(self.source, memo), self.view_fn, self.meta_view)
