import pytest
import torch

from sharded.layout import Cut


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("rows", [1, 2, 5, 6, 9])
def test_rows_are_cut_as_torch_chunk_cuts_them(rows, size):
    whole = torch.arange(rows * 3).view(rows, 3)
    cut = Cut.of(whole, size)
    chunks = [*whole.chunk(size), *[whole[:0]] * size]
    for rank in range(size):
        assert torch.equal(cut.take(whole, rank), chunks[rank])
        assert torch.equal(cut.flatten(whole)[rank * cut.piece : (rank + 1) * cut.piece], chunks[rank].flatten())


def test_channels_last_is_flattened_without_a_copy():
    whole = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    cut = Cut.of(whole, 2)
    assert cut.strides == whole.stride()
    assert cut.flatten(whole).data_ptr() == whole.data_ptr()
