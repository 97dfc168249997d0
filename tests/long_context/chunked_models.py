"""Tiny models and loops for `chunk_tokens=` and `offload_activations=`."""

import contextlib
import warnings

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, WIDTH = 50, 8


def feed_forward(*more):
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), *more, nn.Linear(24, WIDTH))


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.qkv, self.layer = nn.Linear(WIDTH, 3 * WIDTH), layer

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        x = x + (query @ key.mT).softmax(-1) @ value
        return x + self.layer(x)


class Decoder(nn.Module):
    """It has no `get_output_embeddings`, and returns its logits."""

    def __init__(self, layer=feed_forward, classes=CLASSES, depth=2):
        super().__init__()
        self.embed = nn.Embedding(classes, WIDTH)
        self.blocks = nn.Sequential(*[Block(layer()) for _ in range(depth)])
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), tokens[:, 1:].flatten())


def train(context, model, loss_of=next_token_loss, steps=2):
    """The ranks have other numbers of chunks."""
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        tokens = context.randint(CLASSES, 2, 7 + 3 * context.rank)
        context.backward(loss := loss_of(model(tokens), tokens))
        context.record(loss)
        optimizer.step()


def causal(kind, **changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": CLASSES, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **sizes | {"num_key_value_heads": 2} | tokens | changes)
    experts = {"experts_implementation": "eager"} if "num_local_experts" in changes else {}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype(), **experts).train()


@contextlib.contextmanager
def warnings_of_chunks():
    """Yields a list, which holds them after the block."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(one.message) for one in caught if "chunk_tokens" in str(one.message)]
