"""Memory that is lent out again and again. Nobody has to give it back: it is free once nothing refers to it."""

from __future__ import annotations

import sys
from operator import attrgetter

import torch
from torch import Tensor

from sharded import torch_internals

_ALIAS = attrgetter("data")


class Reusable:
    """CPU tensors, each with a storage of its own. Borrowers get aliases, so they can change nothing but the memory."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = list(map(_ALIAS, tensors))
        self._storages = list(map(Tensor.untyped_storage, tensors))
        self._places = self._locate()
        self.size = sum(tensor.nbytes for tensor in tensors)

    def lend(self) -> list[Tensor]:
        for storage in self._storages:
            vars(storage).clear()  # What the last borrower noted there.
        return list(map(_ALIAS, self._tensors))

    def is_free(self) -> bool:
        return self._users() == _NO_USERS

    def is_intact(self) -> bool:
        """False if a borrower has resized or moved the memory, as `share_memory_` does."""
        return self._locate() == self._places

    def _users(self) -> tuple[int, int]:
        """The most tensors on one storage, and the most references to one from Python."""
        return torch_internals.most_holders_of(self._storages), max(map(sys.getrefcount, self._storages))

    def _locate(self) -> list[int]:
        return [*map(torch_internals.data_address, self._tensors), *map(torch.UntypedStorage.nbytes, self._storages)]


# The counts of one that was never lent, which differ among versions of Python and of torch.
_UNLENT = Reusable([torch.empty(0, device="cpu")])
_NO_USERS = _UNLENT._users()
