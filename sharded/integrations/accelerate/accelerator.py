"""`ShardedAccelerator`.

A sharded model acts as the plain one, so most of `Accelerator` is right as it is: clipping, mixed precision, state
dicts. Its collectives serve the other ranks first, like all that a script makes (`coordinator/arrivals.py`).
"""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils import recursively_apply
from torch import nn

import sharded
from sharded.coordinator.arrivals import all_arrive
from sharded.functions.lookup import state_of
from sharded.integrations import common, overrides
from sharded.integrations.accelerate import groups, loaders, state
from sharded.integrations.sharder import Sharder, Sharding, sharded_wrapper

_OTHER_ENGINES = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


class ShardedAccelerator(Accelerator):  # type: ignore[misc]
    """A drop-in for `accelerate.Accelerator`. `prepare` shards each model, where the stock one would add DDP.

    `sharding` holds the options of `ShardedModule`, and `writers`, `readers` and `background` for `save_state`.

    Example:
        accelerator = ShardedAccelerator(sharding={"param_dtype": torch.bfloat16})
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    """

    _gathers_groups = False  # Whether `gather` is being called for metrics.
    _has_dealt_to_ranks = False  # Whether a script has used `split_between_processes`.
    _has_told_processes = False  # Whether a script has read `num_processes`.

    def __init__(self, *args: Any, sharding: Sharding = None, **kwargs: Any) -> None:
        sharder = Sharder(sharding)
        super().__init__(*args, **kwargs)
        timeout = self.init_handler and self.init_handler.timeout
        sharder.take_defaults(timeout and timeout.total_seconds(), getattr(self.ddp_handler, "broadcast_buffers", None))
        self._begin(sharder, is_trainers=False)

    @classmethod
    def adopt(cls, accelerator: Any, sharder: Sharder) -> None:
        """Turn the accelerator that a `Trainer` has just made into one of these."""
        accelerator.__class__ = cls
        accelerator._begin(sharder, is_trainers=True)

    def _begin(self, sharder: Sharder, is_trainers: bool) -> None:
        self._sharder, self._has_advised = sharder, False
        self._is_trainers = is_trainers
        self._is_accumulating = is_trainers  # A trainer calls `no_sync` only for that.
        if self.distributed_type in _OTHER_ENGINES or self.parallelism_config is not None:
            setting = "parallelism_config" if self.parallelism_config else self.distributed_type.value
            raise ValueError(
                f"accelerate is set up for {setting}, but the model is sharded here. Remove that from the arguments, "
                "and launch with torchrun, or with an accelerate config whose distributed_type is MULTI_GPU."
            )

    # Preparing

    @overrides(Accelerator)
    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (one for one in args if isinstance(one, nn.Module)):
            self._sharder.note_groups_of(model)  # A loader that comes before it must know.
        return super().prepare(*args, **kwargs)

    @overrides(Accelerator)
    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if next(model.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        module = self._sharder.shard(model)
        if self._dataloaders:
            self._refuse_tensor_parallelism()
        if any(loaders.ranks_per_batch(one) != self._sharder.group_size for one in self._dataloaders):
            raise ValueError(
                "This model has context_parallel=, but a loader has been prepared before it, which gives each rank a "
                "batch of its own. Prepare the model first, or both in one call."
            )
        if not self._has_advised:
            self._has_advised = common.advise_param_dtype(
                module, self.mixed_precision, "sharding={{'param_dtype': {}}}"
            )
        if self._sharder.logs.is_on and self._trained_model() is None and _trains(module):
            self._sharder.logs.begin(module)
        is_wrapped = isinstance(model, sharded.ShardedModule)
        # In evaluation mode accelerate adds autocast and compilation, but no DDP.
        prepared = super().prepare_model(module if is_wrapped else model, device_placement=False, evaluation_mode=True)
        if prepared is not module or (evaluation_mode and not is_wrapped):
            return prepared
        return model if is_wrapped else sharded_wrapper(module)

    @overrides(Accelerator)
    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        self._refuse_tensor_parallelism()
        size, arguments = self._sharder.group_size, (data_loader, device_placement, slice_fn_for_dispatch)
        if size == 1 or loaders.is_followed(data_loader):
            return loaders.follow(super().prepare_data_loader(*arguments))
        prepared = loaders.follow(groups.prepared_loader(self, size, *arguments), size=size)
        self._dataloaders.append(prepared)
        return prepared

    def _refuse_tensor_parallelism(self) -> None:
        if self._sharder.is_tensor_parallel:
            raise ValueError(
                "A prepared loader gives each rank a batch of its own, but the ranks that share a tensor-parallel "
                "layer need the same one. Do not prepare the loader, and give its sampler sharded.data_ranks(model)."
            )

    @overrides(Accelerator)
    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if (size := self._sharder.group_size) > 1:
            groups.GroupScheduler.adopt(prepared, size)
            if self._has_told_processes and isinstance(prepared, groups.GroupScheduler):
                warnings.warn(
                    f"Under context_parallel={size}, a prepared scheduler steps once for each group, but "
                    "accelerator.num_processes counts all ranks. If you have multiplied the schedule's length or its "
                    f"warm-up by that, it is {size} times too long. Multiply by {prepared.groups} instead.",
                    stacklevel=2,
                )
        return prepared

    @property
    def num_processes(self) -> int:
        """All ranks, as in `gather` and `reduce`, so that a sum that is divided by it stays right in any group."""
        self._has_told_processes = True
        return int(super().num_processes)

    @overrides(Accelerator)
    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """State stays with its shards, which with offload are not on the device."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    @overrides(Accelerator)
    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The user's own module. It stays sharded, and any call into it gathers what it needs."""
        return super().unwrap_model(common.inner_module(model), *args, **kwargs)

    # Metrics

    @overrides(Accelerator)
    def split_between_processes(self, *args: Any, **kwargs: Any) -> Any:
        self._has_dealt_to_ranks = not self._is_trainers  # A trainer gathers only for its own loaders.
        return super().split_between_processes(*args, **kwargs)

    @overrides(Accelerator)
    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Each sample once. Under `context_parallel=`, that is one rank's data of each group."""
        if (size := self._sharder.group_size) == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        if self._has_dealt_to_ranks and not self.gradient_state.in_dataloader:
            raise ValueError(
                "Under context_parallel=, gather_for_metrics takes the data of one rank in each group, but "
                "split_between_processes has given every rank other data. For that data, use accelerator.gather or "
                "accelerate.utils.gather_object. For a prepared loader's, call gather_for_metrics inside its loop."
            )
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return super().gather_for_metrics([] if self.process_index % size else input_data, use_gather_object=True)
        self._gathers_groups = True
        try:
            return super().gather_for_metrics(input_data)
        finally:
            self._gathers_groups = False

    @overrides(Accelerator)
    def gather(self, tensor: Any) -> Any:
        gathered = super().gather(tensor)
        return groups.one_of_each_group(gathered, self._sharder.group_size) if self._gathers_groups else gathered

    # Accumulating

    @contextlib.contextmanager
    @overrides(Accelerator)
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """At stage 3 each micro-batch is reduced, so that no rank holds whole gradients."""
        with contextlib.ExitStack() as stack:
            before, self._is_accumulating = self._is_accumulating, True
            try:
                stack.enter_context(super().accumulate(*models))
            finally:
                self._is_accumulating = before
            yield

    @overrides(Accelerator)
    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        if (wrapper := sharded_wrapper(model)) is None:
            return contextlib.nullcontext()
        return common.accumulating(wrapper) if self._is_accumulating else wrapper.no_sync()

    @contextlib.contextmanager
    @overrides(Accelerator)
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """Ranks may run other numbers of forwards and backwards in here, but all must take the same optimizer steps."""
        samplers = [getattr(loader, "batch_sampler", None) for loader in self._dataloaders]
        before = [(one, one.even_batches) for one in samplers if one is not None and hasattr(one, "even_batches")]
        if even_batches is not None and len(before) < len(samplers):
            warnings.warn(
                "even_batches is only supported for map-style datasets, so some loaders ignore it.", stacklevel=3
            )
        wrappers = (sharded_wrapper(one) for one in joinables if isinstance(one, nn.Module))
        wrapper = next(filter(None, wrappers), None)  # One model's `join` serves all.
        try:
            for sampler, value in before:
                sampler.even_batches = value if even_batches is None else even_batches
            with contextlib.nullcontext() if wrapper is None else wrapper.join():
                yield
        finally:
            for sampler, value in before:
                sampler.even_batches = value

    # Logging

    @overrides(Accelerator)
    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """With `report` among the options, the figures for the steps since the last call are logged too."""
        if self._sharder.logs.is_on and (model := self._trained_model()) is not None:
            values = {**values, **self._sharder.logs.scalars(model)}
        super().log(values, *args, **kwargs)

    def _trained_model(self) -> nn.Module | None:
        return next(filter(_trains, filter(None, map(sharded_wrapper, self._models))), None)

    # Saving

    @overrides(Accelerator)
    def save_model(self, model: nn.Module, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Rank zero writes accelerate's files, while the others serve it. They may also leave this call out."""
        stock = super().save_model
        if (wrapper := sharded_wrapper(model)) is None or self.project_configuration.save_on_each_node:
            stock(model, save_directory, *args, **kwargs)
        else:
            common.write_into(save_directory, wrapper, lambda folder: stock(model, folder, *args, **kwargs))

    @overrides(Accelerator)
    def save_state(self, output_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Write one checkpoint of all that was prepared or registered, which loads at any world size.

        If rank zero calls this alone, it writes accelerate's own files, and holds each whole in host memory meanwhile.
        """
        model = self._a_sharded_model()
        is_ours = not self._sharder.checkpoints.stock_files
        if is_ours and model is not None and all_arrive(state_of(model, "save_state").coordinator, "save_state"):
            return state.save(self, model, output_dir, self._sharder.checkpoints)
        self._sharder.checkpoints.finish()
        folder = super().save_state(output_dir, *args, **kwargs)
        if self.is_main_process and Path(folder, state.SUBFOLDER, "manifest.json").exists():
            shutil.rmtree(Path(folder, state.SUBFOLDER))  # An earlier state, which `load_state` would prefer.
        return folder

    @overrides(Accelerator)
    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        """Load what `save_state` wrote, ours or the stock one. Every rank calls this."""
        self._sharder.checkpoints.finish()
        folder, is_ours = state.find(self, input_dir)
        if is_ours:
            state.load(self, folder, self._sharder.checkpoints, load_kwargs or {}, options.get("strict", True))
        else:
            super().load_state(folder, load_kwargs, **options | {"map_location": "cpu"})

    @overrides(Accelerator)
    def end_training(self) -> None:
        self._sharder.checkpoints.finish()
        if (model := self._a_sharded_model()) is not None:  # Rank zero may still be saving it.
            all_arrive(state_of(model, "end_training").coordinator, "end_training")
        super().end_training()

    def _a_sharded_model(self) -> nn.Module | None:
        return next(filter(None, map(sharded_wrapper, self._models)), None)


def _trains(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters())
