"""Tiny decoders of transformers, and batches that the ranks of a group share."""

import torch
import torch.distributed as dist
import transformers as hf

VOCABULARY = 31
# transformers computes losses, norms and rotations in float32, whose sums come in another order when they are split.
TOLERANCE = 2e-6


def decoder(family="Llama", attention="sdpa", head="ForCausalLM", heads=(4, 2), **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "head_dim": 4, "pad_token_id": 0}
    sizes |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "initializer_range": 0.3}
    kind = getattr(hf, family + head)
    config = kind.config_class(vocab_size=VOCABULARY, **sizes | options)
    return kind._from_config(config, attn_implementation=attention, experts_implementation="eager").train()


def tokens(size, step=0, length=9, rows=2):
    """The same on each `size` neighbouring ranks."""
    generator = torch.Generator("cpu").manual_seed(100 * step + dist.get_rank() // size)
    drawn = torch.randint(1, VOCABULARY, (rows, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


def batches(size, length=37):
    """Without padding, with padding on either side and in between, and packed."""
    ids = tokens(size, length=length, rows=3)
    mask = torch.ones_like(ids)
    mask[0, -5:] = mask[1, :20] = mask[2, 3:6] = 0
    positions = torch.cat([torch.arange(count) for count in (3, 1, 25, length - 29)])
    positions = torch.stack([positions, positions, torch.arange(length)])
    return [
        {"input_ids": ids[:1, :8], "labels": ids[:1, :8]},
        {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)},
        {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False},
    ]


def train(context, model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in inputs:
        optimizer.zero_grad()
        outputs = model(**batch)
        context.record(outputs.loss, outputs.logits)
        context.backward(outputs.loss)
        optimizer.step()


def require_split(context, model):
    import sharded

    assert context.plain or sharded.stats(model).bytes_exchanged > 0
