"""What the performance pages hold: each section's command, and the words around it."""

from __future__ import annotations

from typing import NamedTuple


class Section(NamedTuple):
    title: str
    command: str  # After `python -m benchmarks.`
    rounds: int  # Zero for figures that repeat exactly.
    about: str = ""


class Page(NamedTuple):
    file: str
    introduction: str
    machine: str  # With fields for its facts. Each section has its own, since they may be run apart.
    sections: dict[str, Section]


COUNTS = (
    "What a forward and a backward take above the plain model's, on the path that NCCL takes: Llama blocks on one "
    "token, with float32 shards, bfloat16 compute and float32 sums, as rank zero of a fake process group on hosts of "
    "eight ranks. Calls are of Python and C functions. Bytes written are those of the kernels, and bytes sent those of "
    "the collectives' whole buffers. `fsdp2` is given float32 sums too. Its default is bfloat16 sums, with which it "
    "sends 6 bytes a parameter, as the next table shows."
)
ACROSS = (
    "The bytes of a whole optimizer step on four nodes. The last column is what one node exchanges with the "
    "others. `sharded-3-cache` has a [`node_cache`](nodes.md) that holds the model, and puts off its sums. "
    "`sharded-3-float32` has `reduce_dtype=torch.float32`. `fsdp2-bf16` is FSDP2's default, which sums in bfloat16. "
    "`fsdp2-node` adds `reshard_after_forward=8`, which is its least traffic with the state sharded over all ranks."
)
ROUNDING = (
    "The relative error of the averaged gradient of a small trained GPT, computed in bfloat16 on nodes of eight ranks. "
    "One process does each reduce's arithmetic, and a test holds the library's result against it. The exact mean is "
    "that of the ranks' bfloat16 gradients, so those rows show the reduce's own rounding alone."
)
NODES = (
    "Two network namespaces with two CPU ranks each, and a limit on the rate between them. The systems are those of "
    "[the counts](#bytes-across-nodes). These ranks use gloo, whose reduce-scatter sends more than NCCL's, and on "
    "which `sharded` sends each rank's rows to each rank of the other node. So both send more than they would on GPUs."
)
PEAKS = (
    "The most bytes in live fake tensors during a forward and a backward of Llama's shapes, with each block recomputed "
    "and the types above. Optimizer state is left out. `fsdp2` has a unit for each block and the root. `fsdp2-ends` "
    "also has one each for the embedding and the head, and gathers the head again for the backward. `sharded` keeps "
    "the head whole until then, so it holds that much more where the logits make the peak."
)

EXCHANGED = (
    "A step of Mixtral 8x7B's shape on fake tensors, at W = 8 with 4,096 tokens a rank, with the types above and even "
    "routing. `sharded-experts` has `experts=True`."
)
WAITING = """\
**This is a model, and no timing.** A cell gives the share of a step in which the compute stream runs no kernel, and
the modelled step. The job is eight nodes of eight H100s, with float32 shards, bfloat16 compute, and each block
recomputed.

- `sharded` has default options. `cache-weights` has a `node_cache` that holds the weights: 1.9 GiB for 8B and 16.4
  GiB for 70B, as much as FSDP2's copy in each node. `cache-all` also holds the sums of gradients, in 5.6 and 49.3
  GiB.
- FSDP2's best is the least waiting of four settings that keep the state sharded over all ranks; `--all` shows each.
  `fsdp2-node` has bfloat16 sums, `reshard_after_forward=8`, and units for the embedding and the head.
  `fsdp2-node-tuned` also keeps two gathers and two reduces in flight, with a process group for the reduces.
- Each library runs on fake tensors with 4 and with 7 blocks, and its kernels, streams, waits and collectives are
  recorded. The times are extended in a straight line to 32 or 80 blocks. The optimizer is left out.
- A kernel takes its time at NVIDIA's peak figures, 989 TFLOPS or 3.35 TB/s. A collective takes its bytes' time on
  NVLink, at 450 GB/s, or on the GPU's link to other nodes. Collectives that run at once share those links.
- The host's time, latency, the bound on an all-to-all's channels, and collectives that slow kernels down are not
  modelled.

At 400 Gbit/s both libraries hide nearly all traffic. `sharded` waits a little longer, since the two stages of its
last reduce follow each other, but it copies less, so its step is slightly shorter. At 25 Gbit/s and one micro-batch,
the link is busy for over 90% of every system's step, so only fewer bytes help. `sharded` has those when it
accumulates with a `node_cache`: `cache-all` then waits for a quarter as many seconds as FSDP2's best. Without a
cache it is slower than that setting."""
EXPERTS = (
    "`sharded-experts` has `experts=True`. `transformers-ep` is transformers' own expert parallelism, with FSDP2 for "
    "the other weights. All use the model's grouped kernels. The router is untrained, and does not route evenly."
)

SECTIONS = {
    "counts": Section("Counts", "counts --worlds 8 32 --models 1024x8 2048x8", 0, COUNTS),
    "across": Section(
        "Bytes across nodes",
        "counts --worlds 32 --models 1024x8 --micro-batches 1 4 "
        "--systems sharded-3 sharded-3-cache sharded-3-float32 fsdp2-bf16 fsdp2-node",
        0,
        ACROSS,
    ),
    "rounding": Section("The rounding of a reduce", "rounding", 0, ROUNDING),
    "peaks": Section("Peak memory", "peaks --cases 8B:8 70B:64", 0, PEAKS),
    "exchanged": Section("Bytes with experts", "experts", 0, EXCHANGED),
    "waiting": Section("Waiting, on a modelled clock", "waiting", 0, WAITING),
    "nodes": Section("Two nodes on a slow link", "nodes", 2, NODES),
    "gpt": Section(
        "A training step",
        "step gpt --together 4 --systems floor sharded-3 fsdp2 sharded-2 ddp fairscale fsdp2-keep deepspeed-3",
        2,
        "![Step time against memory](time-and-memory.svg)",
    ),
    "deep": Section(
        "Many small layers",
        "step deep --steps 20 --together 5 --no-count-tensors --systems floor sharded-3 sharded-2 fsdp2 ddp",
        2,
        "Here a step is bound by the host's time for each layer, and a model this small is better off under DDP.",
    ),
    "budget": Section(
        "An activation budget",
        "budget --plot docs/budget.svg",
        2,
        "![Step time against memory at five budgets](budget.svg)",
    ),
    "experts": Section("Experts", "step experts --together 5", 2, EXPERTS),
    "generate": Section(
        "Generation",
        "step generate --together 3 --systems floor sharded-3 fsdp2 sharded-2 sharded-3-gathered fsdp2-keep",
        1,
    ),
    "trainers": Section(
        "Trainers",
        "trainers",
        2,
        "TRL's trainers on two ranks, with a Llama of 12 layers x 768 that each loads by name. The peak is resident "
        "memory. accelerate offers FSDP only on accelerators, so the benchmark switches it on itself.",
    ),
    "checkpoint": Section("Checkpoints", "checkpoint --saves 2", 2),
    "store": Section(
        "Checkpoints in an object store",
        "checkpoint --store --megabytes 300 --saves 1",
        1,
        "The store is moto's S3 server on loopback, which shares the cores with the ranks.",
    ),
}

INTRODUCTION = """# Performance

**No figure on this page comes from a GPU.** There are three kinds:

- From [Counts](#counts) to [Bytes with experts](#bytes-with-experts): exact counts of what a GPU user pays for, taken
  on the path that NCCL takes. They repeat on any machine.
- [Waiting](#waiting-on-a-modelled-clock): a model of a GPU cluster.
- From [Two nodes](#two-nodes-on-a-slow-link) on: times on CPU ranks, on gloo, with one thread each. A GPU overlaps
  communication with compute, which a single core cannot, so expect other ratios there.

[`sharded check`](clusters.md) times `sharded` beside FSDP2 on your own cluster. `python -m benchmarks.page` writes this
page, and with `--gpu` it writes one like it on a machine with a GPU. `sharded-3` and `sharded-2` are `stage=3` and
`stage=2`.

Compare times only within a table. Each is a median over interleaved rounds in fresh processes, with the lowest and
highest round in brackets, and a run fails unless all systems reach the same losses. With `--together N`, each N systems
take turns at every step. *Floor* is the same compute with no communication, and the optimizer on 1/W; *overhead* is the
time above it. `fsdp2-keep` is FSDP2 without resharding after the forward.
Times on this machine move by a quarter or more, so read a table of one round as a rough guide.
[benchmarks/README.md](../benchmarks/README.md) has the workloads and the columns.
"""

_STEPS = "--warmup 5 --steps 20 --together 5"
_FEW_STEPS = "--warmup 4 --steps 8 --together 5"
_LARGE = "bfloat16 --layers 16 --width 2048 --rows 8 --length 1024"
_STAGES = "--systems floor sharded-3 sharded-2 fsdp2"

GPU_SECTIONS = {
    "large": Section(
        "A large model, as one of eight ranks", f"step {_LARGE} --fake-ranks 8 {_FEW_STEPS} {_STAGES} fsdp2-keep", 3
    ),
    "small": Section(
        "Small models, as one of eight ranks", f"step gpt deep --fake-ranks 8 {_STEPS} --no-count-tensors", 3
    ),
    "loops": Section(
        "Other loops, as one of eight ranks",
        f"step bfloat16 micro-batches recompute lora --untrained --fake-ranks 8 {_STEPS}",
        2,
    ),
    "generate": Section(
        "Generation, as one of eight ranks", "step generate --untrained --fake-ranks 8 --steps 3 --together 6", 2
    ),
    "one-rank": Section(
        "One rank on NCCL", f"step gpt --device cuda --ranks 1 {_STEPS} --no-count-tensors {_STAGES} ddp", 3
    ),
}

GPU_INTRODUCTION = """# Performance on a GPU

`python -m benchmarks.page --gpu` writes this page, by the method of [the CPU figures](performance.md).

**Nothing is sent between GPUs here**, so such times show the cost of copies, launches and host time, and say nothing
of how well a link is used. With `--fake-ranks 8` one process holds an eighth of the state, as the first of eight ranks
would. Each buffer of a collective is filled by one kernel, for all systems alike, and no rank is waited for. Tokens
a second are those of that one rank.
"""

_HOST = "{cores} cores of an {processor}, with torch {torch} and Python {python}"

CPU = Page("performance.md", INTRODUCTION, _HOST, SECTIONS)
GPU = Page("performance-gpu.md", GPU_INTRODUCTION, "one {gpu}, beside " + _HOST, GPU_SECTIONS)
