"""One rank's part in timing one system on one workload."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import sharded
from benchmarks import fakes, turns
from benchmarks.memory import peak_resident_bytes, peak_tensor_bytes
from benchmarks.systems import SET_UP, Job, Trainer
from benchmarks.workloads import Workload
from examples.gpt import GPT, Block, next_token_loss


def measure(device: torch.device, workload: dict[str, Any], system: str, count_tensors: bool) -> dict[str, Any]:
    """Times and peaks are those of the worst rank, and losses are means over the ranks."""
    work = Workload(**workload)
    if not work.fake_ranks:
        return _measure(device, work, system, count_tensors)
    with fakes.group_of_twins(work.fake_ranks):
        return _measure(device, work, system, count_tensors)


def _measure(device: torch.device, work: Workload, system: str, count_tensors: bool) -> dict[str, Any]:
    job = build(work, device)
    trainer = SET_UP[system](job)
    data = torch.Generator().manual_seed(1 + dist.get_rank())
    losses = []

    def draw() -> torch.Tensor:
        shape = (work.micro_batches, work.rows, work.length + 1)
        return torch.randint(work.vocabulary, shape, generator=data).to(device)

    def timed_step(kind: Workload) -> float:
        turns.next_turn()
        batches = draw()
        return timed(lambda: losses.append(step(trainer, kind, batches)), device)

    # Each generated token is a forward of its own, so a few warm up as well as all would.
    short = dataclasses.replace(work, new_tokens=min(work.new_tokens, 6))
    warmup_seconds = [timed_step(short) for _ in range(work.warmup)]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = [timed_step(work) for _ in range(work.steps)]
    turns.next_turn()

    result: dict[str, Any] = {}
    peaks = {"resident_bytes": peak_resident_bytes()}
    if device.type == "cuda":
        peaks["device_bytes"] = torch.cuda.max_memory_allocated()
    elif count_tensors:
        # Only now, so that this and what follows disturb no other figure.
        peaks["tensor_bytes"] = peak_tensor_bytes(lambda: step(trainer, work, draw()))
    if count_tensors and system == "sharded-3" and work.is_simple and not work.activation_budget:
        result["bound"] = memory_bound(trainer.model, work, draw()[0])

    totals = over_ranks([float(loss) for loss in losses], dist.ReduceOp.SUM, device)
    return result | {
        "seconds": seconds,
        "warmup_seconds": warmup_seconds,
        "losses": [total / (1 if work.fake_ranks else dist.get_world_size()) for total in totals],
        "peaks": dict(zip(peaks, over_ranks(list(peaks.values()), dist.ReduceOp.MAX, device), strict=True)),
        "ranks": dist.get_world_size(),
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
    }


def build(work: Workload, device: torch.device) -> Job:
    torch.manual_seed(0)
    if not work.hugging_face:
        return Job(GPT(work.layers, work.width, work.vocabulary, work.length).to(device), Block, work, device)

    from transformers import GPT2Config, GPT2LMHeadModel, MixtralConfig, MixtralForCausalLM

    if work.experts:
        sizes = {"num_hidden_layers": work.layers, "hidden_size": work.width, "intermediate_size": 5 * work.width // 2}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
        config = MixtralConfig(vocab_size=work.vocabulary, num_local_experts=work.experts, **sizes, **heads)
        module = MixtralForCausalLM(config)
        return Job(module.to(device), type(module.model.layers[0]), work, device)

    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if work.pretrained:
        module = GPT2LMHeadModel.from_pretrained(work.pretrained, **no_dropout)
    else:
        sizes = {"n_layer": work.layers, "n_embd": work.width, "vocab_size": work.vocabulary}
        sizes["n_head"] = max(2, work.width // 64)
        module = GPT2LMHeadModel(GPT2Config(bos_token_id=1, eos_token_id=1, **sizes, **no_dropout))
    block = type(module.transformer.h[0])
    if work.lora:
        from peft import LoraConfig, get_peft_model

        module = get_peft_model(module, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    return Job(module.train(not work.new_tokens).to(device), block, work, device)


def step(trainer: Trainer, work: Workload, batches: torch.Tensor) -> torch.Tensor:
    """Train for one step and return the loss, or generate and return a checksum of the tokens."""
    if work.new_tokens:
        return generate(trainer, batches[0, :, :-1], work.new_tokens)

    (trainer.zero_grad or trainer.optimizer.zero_grad)()
    total = 0.0
    for index, batch in enumerate(batches, start=1):
        with contextlib.nullcontext() if index == len(batches) else trainer.no_sync():
            if work.hugging_face:
                loss = trainer.model(input_ids=batch[:, :-1], labels=batch[:, :-1], use_cache=False).loss
            else:
                loss = next_token_loss(trainer.model, batch)
            trainer.backward(loss / len(batches))
        total += loss.detach() / len(batches)
    trainer.optimizer.step()
    return total


def generate(trainer: Trainer, prompt: torch.Tensor, count: int) -> torch.Tensor:
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    with trainer.generating():
        tokens = trainer.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return (tokens * torch.arange(1, tokens.shape[1] + 1, device=tokens.device)).sum()


def memory_bound(model: nn.Module, work: Workload, batch: torch.Tensor) -> dict[str, int]:
    """The terms of what stage 3 should need, in bytes."""
    summary = sharded.summary(model)
    plain = build(work, batch.device).module
    at_rest = peak_tensor_bytes(lambda: None)
    return {
        "state": 4 * summary.whole_bytes // summary.world_size,  # Weights, gradients and AdamW's two averages.
        "activations": peak_tensor_bytes(lambda: next_token_loss(plain, batch)) - at_rest,
        "units": 2 * sum(sorted(unit.whole_bytes for unit in summary.units)[-2:]),
    }


def timed(work: Callable[[], Any], device: torch.device) -> float:
    """Seconds from a common start until the last rank's device has finished `work`."""
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    finish()
    dist.barrier()
    start = time.perf_counter()
    work()
    finish()
    return over_ranks([time.perf_counter() - start], dist.ReduceOp.MAX, device)[0]


def over_ranks(values: list[float], op: dist.ReduceOp, device: torch.device) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, op)
    return tensor.tolist()
