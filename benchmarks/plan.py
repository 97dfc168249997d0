"""How far `sharded plan` lies from the peak of live tensors, and the bytes moved, in a real run on two ranks."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import tempfile
from typing import Any, NamedTuple

import peft
import torch
import transformers

import sharded
from benchmarks import launch, report
from benchmarks.memory import peak_tensor_bytes
from sharded import cli
from sharded.integrations.transformers import from_pretrained

BATCH, LENGTH = 2, 64


class Case(NamedTuple):
    words: str  # For `sharded plan`.
    options: dict[str, Any]  # The same, for `from_pretrained`.
    length: int = LENGTH


def _lora() -> dict[str, Any]:
    return {"adapter": peft.LoraConfig(r=8, target_modules="all-linear")}


_NF4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
CASES = {
    "stage-3": Case("", {}),
    "stage-2": Case("--stage 2", {"stage": 2}),
    "bfloat16-recompute": Case("--param-dtype bf16 --recompute", {"param_dtype": torch.bfloat16, "recompute": True}),
    "budget": Case("--activation-budget 1500KiB", {"activation_budget": "1500KiB"}),
    "8-bit": Case("--optimizer adamw-8bit", {}),
    "reference": Case("--reference", {}),
    "lora": Case("--lora 8", _lora()),
    "qlora": Case("--lora 8 --4bit", _lora() | {"quantization_config": _NF4}),
    "chunks": Case("--chunk-tokens 40", {"chunk_tokens": 40}, 128),
    "split-chunks": Case(
        "--context-parallel 2 --chunk-tokens 40 --recompute --param-dtype bf16",
        {"context_parallel": 2, "chunk_tokens": 40, "recompute": True, "param_dtype": torch.bfloat16},
        256,
    ),
}
# On CPU ranks nothing is offloaded, so the tests run these on the simulated device.
DEVICE_CASES = {
    "offloaded": Case("--offload-activations", {"offload_activations": True}, 128),
    "all-three": Case(
        "--context-parallel 2 --chunk-tokens 40 --recompute --offload-activations",
        {"context_parallel": 2, "chunk_tokens": 40, "recompute": True, "offload_activations": True},
        256,
    ),
}


def write_model(device: Any, folder: str, tiny: bool = False) -> None:
    width, layers, vocabulary = (64, 4, 256) if tiny else (512, 8, 4096)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def forecast(folder: str, name: str, backend: str = "gloo") -> dict[str, int]:
    case = (CASES | DEVICE_CASES)[name]
    words = f"-w 2 -b {BATCH} -s {case.length} --backend {backend} --json {case.words}"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if cli.main(["plan", folder, *words.split()]):
            raise RuntimeError(f"sharded plan {words} has failed.")
    found = json.loads(output.getvalue())
    moved = sum(size for kind, size in found["moved"].items() if kind != "host copies")
    return {"peak": found["device"]["peak"], "moved": moved}


def measure(device: torch.device, folder: str, name: str) -> dict[str, int]:
    case, others = (CASES | DEVICE_CASES)[name], peak_tensor_bytes(lambda: None, device=device)
    model = from_pretrained(folder, device=device, **case.options).train()
    frozen = [from_pretrained(folder, device=device).requires_grad_(False)] if name == "reference" else []
    trained = [param for param in model.parameters() if param.requires_grad]
    if name == "8-bit":
        optimizer = sharded.optim.elementwise(importlib.import_module("bitsandbytes.optim").AdamW8bit)(trained)
    else:
        optimizer = torch.optim.AdamW(trained, fused=True)

    def step() -> None:
        ids = torch.arange(BATCH * case.length, device=device).view(BATCH, -1) % 256
        with torch.no_grad():
            for reference in frozen:
                reference(ids, labels=ids, use_cache=False)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def moved() -> int:
        counts = map(sharded.stats, [model, *frozen])
        return sum((one.bytes_gathered + one.bytes_reduced) // 2 + one.bytes_exchanged for one in counts)

    step()
    before, peak = moved(), peak_tensor_bytes(step, device=device)
    return {"peak": peak - others, "moved": moved() - before}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_model(None, folder)
        for name in CASES:
            real = launch.launch("benchmarks.plan:measure", 2, "cpu", folder=folder, name=name)
            plan, row = forecast(folder, name), {"options": name}
            for key in ("peak", "moved"):
                row[f"{key}, planned / real"] = f"{plan[key] / 2**20:.1f} / {real[key] / 2**20:.1f} MiB"
                row[f"{key} error"] = f"{plan[key] / real[key] - 1:+.1%}"
            rows.append(row)
    print(report.table(rows))


if __name__ == "__main__":
    main()
