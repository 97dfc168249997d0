"""Scripts that know nothing of this library, each run with `sharded run` and without: `python -m benchmarks.unedited`.

For a script that saves a model, it gives the largest difference between the two runs' weights, and rank zero's share of
the state. For accelerate's test scripts, which check themselves, it gives both exit statuses.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file

TOLERANCE = 1e-5
PATIENCE_SECONDS = 240
SCRIPTS = Path(__file__).parent / "scripts"
_TRL = (
    "--model_name_or_path {inputs}/model --output_dir {out} --use_cpu --bf16 false --dtype float32 --max_steps 4 "
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 1e-3 --adam_epsilon 1e-5 "
    "--report_to none --save_steps 2"
)
_CLIP = (
    "--model local-dir:{inputs}/clip --train-data {inputs}/clip/pairs.tsv --dataset-type csv --logs {out} --name job "
    "--device sim --dist-backend nccl --precision fp32 --workers 0 --batch-size 2 --epochs 1 --warmup 1 --eps 1e-4 "
    "--grad-clip-norm 1 --gather-with-grad"
)


@dataclass(frozen=True)
class Case:
    command: str  # What follows `torchrun ...`, or `torchrun ... -m sharded run`.
    weights: str | None = "model.safetensors"
    only_under_run: str = ""  # More arguments of the script, which could not run here without `sharded run`.
    variables: dict[str, str] = field(default_factory=dict)
    flags: str = ""  # Of `sharded run`.
    is_simulated: bool = False  # For a script that cannot run DDP on CPUs, and so takes the tests' simulated device.


def _accelerate(name: str, flags: str = "") -> Case:
    return Case(f"-m accelerate.test_utils.scripts.{name}", None, "", {"ACCELERATE_USE_CPU": "true"}, flags)


_SFT = f"-m trl.scripts.sft {_TRL} --dataset_name {{inputs}}/texts"
CASES = {
    "language": Case(f"{SCRIPTS}/language.py --out {{out}}", "checkpoint.pt"),
    "language-compiled": Case(f"{SCRIPTS}/language.py --out {{out}} --compile --steps 3", "checkpoint.pt"),
    "classification": Case(f"{SCRIPTS}/classification.py --out {{out}} --workers 1", "checkpoint.pt"),
    "trl-sft": Case(_SFT),
    "trl-sft-deepspeed": Case(_SFT, only_under_run="--deepspeed {inputs}/zero3.json"),
    "trl-sft-lora": Case(f"{_SFT} --use_peft --lora_dropout 0", "adapter_model.safetensors", "--fsdp"),
    "trl-dpo": Case(f"-m trl.scripts.dpo {_TRL} --dataset_name {{inputs}}/pairs"),
    "open-clip": Case(f"-m open_clip_train.main {_CLIP}", "job/checkpoints/epoch_1.pt", is_simulated=True),
    "accelerate-script": _accelerate("test_script"),
    "accelerate-sync": _accelerate("test_sync", "--stage=2"),  # It requires that `accumulate` averages nothing.
}


def write_inputs(folder: Path) -> None:
    """A tiny Llama with its tokenizer, two datasets and a config for ZeRO-3."""
    import tokenizers
    import transformers as hf

    torch.manual_seed(0)
    letters = ["<pad>", "<s>", "</s>", *" abcdefghijklmnopqrstuvwxyz"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(**sizes, vocab_size=len(letters), pad_token_id=0, bos_token_id=1, eos_token_id=2)
    hf.LlamaForCausalLM(config).save_pretrained(folder / "model")
    words = [" ".join(letters[4 + (row * step) % 26] * step for step in range(1, 3 + row % 4)) for row in range(32)]
    datasets = {
        "texts": [{"text": text} for text in words],
        "pairs": [{"prompt": text, "chosen": " yes" + text[0], "rejected": " no" + text[-1]} for text in words],
    }
    for name, rows in datasets.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    zero = {"zero_optimization": {"stage": 3, "overlap_comm": True}, "gradient_clipping": "auto"}
    (folder / "zero3.json").write_text(json.dumps(zero))


def write_clip(folder: Path) -> None:
    """The config of a tiny CLIP, and images with captions."""
    from PIL import Image

    folder.mkdir()
    tower = {"layers": 2, "width": 32}
    towers = {
        "vision_cfg": tower | {"image_size": 16, "patch_size": 8, "head_width": 16},
        "text_cfg": tower | {"heads": 2},
    }
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": {"embed_dim": 16, **towers}}))
    for number in range(16):
        Image.new("RGB", (16, 16), (16 * number, 255 - 9 * number, number**2)).save(folder / f"{number}.png")
    rows = [f"{folder}/{number}.png\tcolour number {number}" for number in range(16)]
    (folder / "pairs.tsv").write_text("\n".join(["filepath\ttitle", *rows]))


def launch(case: Case, inputs: Path, out: Path, ranks: int, under_run: bool) -> subprocess.CompletedProcess[str]:
    words = f"-m sharded run {case.flags} {case.command} {case.only_under_run}" if under_run else case.command
    words = f"-m tests.simulator {words}" if case.is_simulated else words
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [word.format(inputs=inputs, out=out) for word in words.split()]
    arguments.insert(arguments[0] == "-m", "--")  # Or torchrun takes a script's `--logs` for short for one of its own.
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CI": "1", "HF_DATASETS_CACHE": str(inputs / "cache")}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPTS.parents[1]), os.environ.get("PYTHONPATH")]))
    out.mkdir(parents=True)
    command, variables = [*launcher, f"--nproc-per-node={ranks}", *arguments], os.environ | variables | case.variables
    with (
        (out / "log").open("w") as log,
        subprocess.Popen(command, env=variables, cwd=out, stdout=log, stderr=log) as job,
    ):
        try:
            job.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun then ends its ranks.
    return subprocess.CompletedProcess(command, job.returncode, (out / "log").read_text(errors="replace"))


def difference(first: Path, second: Path) -> float:
    def read(path: Path) -> dict[str, torch.Tensor]:
        if path.suffix == ".safetensors":
            return load_file(path)
        saved = torch.load(path, lambda storage, place: storage, weights_only=False)
        return saved["model"] if "model" in saved else saved["state_dict"]

    ours, theirs = read(first), read(second)
    if ours.keys() != theirs.keys():
        return float("inf")
    return max((ours[name].double() - theirs[name].double()).abs().max().item() for name in ours)


def compare(name: str, folder: Path, ranks: int = 2) -> dict[str, float | None]:
    """`folder` holds the inputs."""
    case, outs = CASES[name], [folder / name / side for side in ("plain", "run")]
    runs = [launch(case, folder, out, ranks, under_run) for out, under_run in zip(outs, (False, True), strict=True)]
    for done in runs:
        if done.returncode:
            print(done.stdout[-6000:], file=sys.stderr)
    share = re.search(r"a rank's state .*\(([\d.]+)%\)", runs[1].stdout)
    has_weights = case.weights is not None and all((out / case.weights).exists() for out in outs)
    return {
        "status": runs[0].returncode,
        "status under run": runs[1].returncode,
        "difference": difference(*(out / str(case.weights) for out in outs)) if has_weights else None,
        "state, %": share and float(share[1]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the logs and the checkpoints")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}.")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out.absolute() if options.out else Path(scratch)
        folder.mkdir(exist_ok=True)
        names = options.cases or [name for name in CASES if name != "open-clip" or find_spec("open_clip_train")]
        if any(name.startswith("trl") for name in names):
            write_inputs(folder)
        if "open-clip" in names:
            write_clip(folder / "clip")
        for name in names:
            found = compare(name, folder, options.ranks)
            failed |= bool(found["status"] or found["status under run"])
            failed |= (found["difference"] or 0) > TOLERANCE
            print(f"{name:22}", ", ".join(f"{key} {value:.3g}" for key, value in found.items() if value is not None))
            sys.stdout.flush()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
