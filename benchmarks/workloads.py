"""The work that `benchmarks.step` times, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace

SHARDING = ("floor", "sharded-3", "sharded-2", "fsdp2", "fsdp2-keep")
REPLICATING = ("ddp", "ddp-zero", "fairscale", "fairscale-buckets")
DEEPSPEED = ("deepspeed-2", "deepspeed-3")
MOVING_TOKENS = ("sharded-experts", "transformers-ep")
SYSTEMS = (*SHARDING, *REPLICATING, *DEEPSPEED, "sharded-3-gathered", *MOVING_TOKENS)


@dataclass(frozen=True)
class Workload:
    """A model, what one step does with it, and the systems that run it unless others are asked for."""

    about: str
    systems: tuple[str, ...] = ("floor", "sharded-3", "fsdp2")
    layers: int = 12
    width: int = 768
    vocabulary: int = 8192
    hugging_face: bool = False  # GPT-2 from transformers, in place of the examples' GPT
    pretrained: str | None = None
    lora: bool = False
    experts: int = 0  # Mixtral from transformers, with so many in a layer
    fake_ranks: int = 0  # one process plays the first of so many ranks
    rows: int = 2  # sequences in one micro-batch of one rank
    length: int = 128
    micro_batches: int = 1
    bfloat16: bool = False
    recompute: bool = False
    activation_budget: int | None = None  # for sharded alone
    new_tokens: int = 0  # generate this many, and do not train
    ranks: int = 2
    count_tensors: bool = False  # in one more step, which is slow
    together: int = 1  # systems that are alive at a time, and take turns at each step
    warmup: int = 2
    steps: int = 3

    @property
    def tokens_a_rank(self) -> int:
        return self.rows * (self.new_tokens or self.length * self.micro_batches)

    @property
    def tolerance(self) -> float:
        """How far two systems' losses may lie apart, given that they sum in different orders."""
        return 1e-2 if self.bfloat16 else 1e-4

    @property
    def is_simple(self) -> bool:
        """Whether a step is one forward and one backward of the examples' GPT, in float32."""
        return not (self.hugging_face or self.bfloat16 or self.recompute or self.micro_batches > 1)

    def can_run(self, system: str) -> bool:
        if self.fake_ranks and system in (*REPLICATING, *DEEPSPEED):
            return False
        if system in MOVING_TOKENS:
            return self.experts > 0 and not self.fake_ranks
        if system in DEEPSPEED:
            return self.is_simple
        if system in REPLICATING:
            # They have no compute type of their own, and generate on a plain model, which is the floor.
            return not (self.bfloat16 or self.new_tokens)
        return system in SHARDING or self.new_tokens > 0

    def tiny(self) -> Workload:
        """The same kind of work in a moment and with no download, to try the benchmark itself."""
        sizes = {"layers": 2, "width": 16, "vocabulary": 64, "length": 8, "new_tokens": min(self.new_tokens, 4)}
        return replace(self, about=f"a tiny stand-in for: {self.about}", pretrained=None, warmup=2, steps=2, **sizes)


_DISTILGPT2 = {"hugging_face": True, "pretrained": "distilbert/distilgpt2", "layers": 6, "vocabulary": 50257}

WORKLOADS = {
    "gpt": Workload(
        "GPT, 12 layers x 768", systems=(*SHARDING, "ddp", "ddp-zero", "fairscale", *DEEPSPEED), count_tensors=True
    ),
    "deep": Workload(
        "GPT, 48 layers x 64, bound by latency",
        systems=(*SHARDING, *REPLICATING, *DEEPSPEED),
        layers=48,
        width=64,
        vocabulary=256,
        rows=1,
        length=64,
        warmup=3,
        steps=10,
        count_tensors=True,
    ),
    "lora": Workload("LoRA of rank 8 on distilgpt2", lora=True, **_DISTILGPT2),
    "micro-batches": Workload("GPT, 12 x 768, 4 micro-batches a step with one reduce", micro_batches=4, steps=2),
    "bfloat16": Workload("GPT, 12 x 768, computed in bfloat16 and reduced in float32", bfloat16=True),
    "recompute": Workload("GPT, 12 x 768, each block recomputed", recompute=True),
    "generate": Workload(
        "distilgpt2, greedy generation of 64 tokens",
        systems=(*SHARDING, "sharded-3-gathered"),
        rows=1,
        length=16,
        new_tokens=64,
        warmup=1,
        steps=1,
        **_DISTILGPT2,
    ),
    "experts": Workload(
        "Mixtral, 4 layers x 512 with 8 experts each, which are 90% of it",
        systems=("floor", "sharded-experts", "fsdp2", "sharded-3", "transformers-ep"),
        layers=4,
        width=512,
        vocabulary=4096,
        hugging_face=True,
        experts=8,
        count_tensors=True,
    ),
}
