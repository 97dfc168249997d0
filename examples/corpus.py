"""Real text that needs no download: the language reference that ships with Python."""

from pydoc_data.topics import topics

import torch


def read_text() -> str:
    return " ".join(" ".join(topics.values()).split())


def draw_windows(tokens: torch.Tensor, step: int, count: int, length: int) -> torch.Tensor:
    """The global batch of a step. It depends on nothing else, so a run resumes with no data position to save."""
    starts = torch.randint(len(tokens) - length, (count, 1), generator=torch.Generator().manual_seed(step))
    return tokens[starts + torch.arange(length)]
