"""The command line of `sharded plan`."""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch

from sharded.comm.world import SIMULATED_HOST_SIZE
from sharded.layout import parse_bytes, select_names
from sharded.module.text import as_dtype
from sharded.planning import advice, network, report
from sharded.planning.config import FromFile
from sharded.planning.simulation import MAX_WORLD_SIZE, OPTIMIZERS, Forecast, Job, simulate
from sharded.planning.workloads import Build, Input, load_workload

DOES_NOT_FIT = 3  # The exit status. An error gives 1, and bad usage 2.
MAX_MICRO_BATCHES = 64
_KEPT_OPTIONS = ("units", "ignore", "param_dtype", "reduce_dtype")  # Which the advice leaves as they are given.


def add_plan(commands: Any) -> None:
    summary = "say how much memory a rank needs and how many bytes it moves, with no cluster"
    parser = commands.add_parser("plan", help=summary, description=f"{summary.capitalize()}.")
    parser.set_defaults(run=_plan, unsimulated={})
    parser.add_argument("model", help="a Hugging Face config.json, folder or name; or package.module:factory")

    add = parser.add_argument_group("the job").add_argument
    add("--world-size", "-w", type=_count, required=True, metavar="W", help="the number of ranks")
    add("--replicas", type=_count, default=1, metavar="N", help="shard over W/N ranks, and replicate N times")
    add("--backend", choices=MAX_WORLD_SIZE, default="nccl", help="nccl for accelerators (default), gloo for CPUs")
    add("--batch", "-b", type=_count, default=1, metavar="N", help="samples in a rank's micro-batch (default 1)")
    add("--seq-len", "-s", type=_count, default=1024, metavar="N", help="tokens in a sample (default 1024)")
    add("--input", type=_input, nargs="+", default=[], metavar="SHAPE", help="in place of tokens: 3x224x224 77:int64")
    add("--micro-batches", type=_count, default=1, metavar="N", help="backwards in a step (default 1)")
    add("--no-sync", action="store_true", help="all but the last hold whole gradients; at stage 2 they always do")
    add("--optimizer", choices=OPTIMIZERS, default="adamw-fused", help="(default adamw-fused)")
    add("--dtype", type=_dtype, help="the type of the shards (default: the factory's, or as from_pretrained)")
    add("--lora", type=_count, metavar="RANK", help="freeze the model, and train an adapter of this rank")
    add("--lora-targets", nargs="+", default=[], metavar="NAME", help="(default: all linear layers)")
    add("--4bit", dest="four_bit", action="store_true", help="with --lora: a base in NF4, as in QLoRA")
    add("--reference", action="store_true", help="a frozen model runs too; with --lora, that is the base")
    add("--trainable", nargs="+", metavar="GLOB", help="freeze all parameters but these")

    add = parser.add_argument_group("the options of ShardedModule").add_argument
    add("--config", action=FromFile, metavar="FILE", help="as for sharded run; flags win")
    add("--stage", type=int, choices=(2, 3), help="(default 3)")
    add("--units", nargs="+", metavar="GLOB")
    add("--ignore", nargs="+", metavar="GLOB")
    add("--experts", nargs="*", metavar="GLOB", help="with no glob, transformers' own; routing is taken to be even")
    add("--param-dtype", type=_dtype, metavar="DTYPE")
    add("--reduce-dtype", type=_dtype, metavar="DTYPE")
    add("--recompute", action="store_true")
    add("--activation-budget", type=_bytes, metavar="SIZE")
    add("--offload", action="store_true")
    add("--memory-budget", type=_bytes, metavar="SIZE")
    add("--shard-size", type=_count, metavar="N")
    add("--node-cache", type=_bytes, metavar="SIZE")
    add("--context-parallel", type=_count, default=1, metavar="K", help="--batch is then a group's, not a rank's")
    add("--chunk-tokens", type=_count, metavar="N")
    add("--offload-activations", action="store_true")

    add = parser.add_argument_group("the answer").add_argument
    about = (
        f"a device's memory: name the options, batch and length that fit, and exit with {DOES_NOT_FIT} if these do not"
    )
    add("--capacity", type=_bytes, metavar="SIZE", help=about)
    add("--host-memory", type=_bytes, metavar="SIZE", help="of each host, for offloading (default: this machine's)")
    add("--json", action="store_true", help="print the figures as JSON, in bytes")
    add("--plot", type=Path, metavar="FILE", help="draw memory over the step, to a .png, .svg or .pdf")


def _plan(options: argparse.Namespace) -> int:
    ranks_a_host = min(options.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", SIMULATED_HOST_SIZE)))
    host = report.Host(options.host_memory or psutil.virtual_memory().total, ranks_a_host, not options.host_memory)
    rooms = options.capacity or 0, host.memory // host.ranks
    try:
        options.stage, options.shard_size = options.stage or 3, _shard_size(options)
        given = {name: getattr(options, name) for name in advice.CHOSEN}
        search = advice.Search(functools.partial(_simulate, options), options.seq_len, given, *rooms)
        figure = None if options.plot is None else report.new_figure()
        forecast = search.forecast(options.batch, given)
        found = report.figures(forecast, options.capacity, host)
        if not options.json:
            print(report.table(found), flush=True)
        if figure is not None:
            report.plot(figure, forecast, options.plot.expanduser(), options.capacity)
        if options.capacity is not None:
            found["advice"] = _advice(options, search, ranks_a_host)
        if options.json or "advice" in found:
            print(json.dumps(found, indent=1) if options.json else report.advice(found["advice"]))
    except (TypeError, ValueError) as error:
        print(f"sharded plan: {error}", file=sys.stderr)
        return 1
    return 0 if found.get("fits", True) else DOES_NOT_FIT


def _shard_size(options: argparse.Namespace) -> Any:
    if options.replicas == 1:
        return options.shard_size
    if options.world_size % options.replicas:
        raise ValueError(f"{options.world_size} ranks do not split into {options.replicas} replicas. Pass a divisor.")
    if options.shard_size not in (None, options.world_size // options.replicas):
        raise ValueError("--replicas and --shard-size both say how many ranks share one copy. Pass only one of them.")
    return options.world_size // options.replicas


def _advice(options: argparse.Namespace, search: advice.Search, ranks_a_host: int) -> dict[str, Any]:
    def described(batch: int, chosen: dict[str, Any], length: int | None = None) -> dict[str, Any]:
        given, forecast = _kept(options) | chosen | options.unsimulated, search.forecast(batch, chosen, length)
        lines = {"line": advice.as_line(given), "run": advice.as_command(given)}
        across = forecast.sent["across nodes"]
        return {"batch": batch, "options": chosen, **lines, "peak": forecast.peak, "across": across}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of budgets that were only guesses.
        best = search.best(options.batch)
        largest, chosen = search.largest_batch(options.batch, best)
        found: dict[str, Any] = {
            "best": None if best is None else described(options.batch, best),
            "largest": described(largest, chosen) if largest else None,
        }
        if best is not None and options.world_size > ranks_a_host:
            layout = ranks_a_host, options.world_size, advice.base_of(best)
            least = network.least_across(search, options.batch, *layout)
            found["across"] = None if least is None else described(options.batch, least)
        if not options.input:
            tokens = search.longest_sample(options.batch, search.given)
            found["longest"] = {"tokens": tokens} | described(options.batch, search.given, tokens) if tokens else None
        if not largest:
            found["remedies"] = _remedies(options, search.shortfall())
    return found


def _remedies(options: argparse.Namespace, sizes: dict[str, int]) -> list[str]:
    """What could free the bytes that one sample still lacks under all options, or else what frees the most."""
    growing, state = sizes["activations"] + sizes["logits"], sum(sizes[kind] for kind in advice.STATE)
    frees = {"smaller inputs" if options.input else "shorter samples": growing}
    frees["more ranks"] = state if sizes["on_host"] else 0
    if sizes["on_host"]:
        frees["hosts with more memory (--host-memory)"] = sizes["missing"]
        if options.optimizer.startswith("adamw") and options.optimizer != "adamw-8bit":
            frees["--optimizer adamw-8bit"] = sizes["optimizer"] * 3 // 4
    if not options.lora:
        frees["--lora"] = sizes["gradients"] + sizes["optimizer"]
    if not options.four_bit:
        frees["--4bit" if options.lora else "--lora with --4bit"] = (sizes["weights"] + sizes["gathered"]) * 3 // 4
    if not sizes["on_host"]:
        frees["smaller --units"] = sizes["gathered"] + sizes["gradients"]
    return [name for name, size in frees.items() if size >= sizes["missing"]] or [max(frees, key=frees.__getitem__)]


def _kept(options: argparse.Namespace) -> dict[str, Any]:
    experts = options.experts == [] or options.experts
    return {name: getattr(options, name) for name in _KEPT_OPTIONS} | {"experts": experts}


def _simulate(options: argparse.Namespace, batch: int, length: int, chosen: dict[str, Any]) -> Forecast:
    if options.micro_batches > MAX_MICRO_BATCHES:
        raise ValueError(f"Pass at most {MAX_MICRO_BATCHES} micro-batches. The peak is the same from three on.")
    if (options.four_bit or options.lora_targets) and not options.lora:
        raise ValueError("--4bit and --lora-targets are for training an adapter. Pass --lora RANK too.")
    adapter = options.lora, options.lora_targets, options.four_bit, options.param_dtype
    build = Build(options.model, options.dtype, options.param_dtype is not None, *adapter)
    workload = load_workload(build, batch, length, options.input)
    if options.trainable:
        trainable = select_names(workload.module, options.trainable, "--trainable")
        for name, param in workload.module.named_parameters():
            param.requires_grad_(name in trainable)
    job = Job(
        workload,
        world_size=options.world_size,
        backend=options.backend,
        optimizer=options.optimizer,
        micro_batches=options.micro_batches,
        no_sync=options.no_sync,
        options=_kept(options) | chosen,
        reference=None if not options.reference else workload.module if options.lora else build.module(),
    )
    return simulate(job)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 to 2**31 - 1, not {text!r}")
    return int(text)


def _dtype(text: str) -> torch.dtype:
    if not isinstance(dtype := as_dtype(text), torch.dtype):
        raise argparse.ArgumentTypeError(f"needs a type such as bfloat16, not {text!r}")
    return dtype


def _bytes(text: str) -> int | None:
    try:
        return parse_bytes(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"needs a size such as 80GiB, not {text!r}") from None


def _input(text: str) -> Input:
    shape, _, dtype = text.partition(":")
    if not re.fullmatch(r"\d+(x\d+)*", shape):
        raise argparse.ArgumentTypeError(f"needs a shape such as 3x224x224 or 77:int64, not {text!r}")
    return tuple(map(_count, shape.split("x"))), _dtype(dtype or "float32")
