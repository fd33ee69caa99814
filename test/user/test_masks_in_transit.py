"""Mask objects on their way from a data set to a layer."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors
from torch.utils.data import DataLoader, default_collate

from sdpa_memeff import masks, xformers
from support import BF16, FP32, assert_close, sdpa, textbook

LENGTH = 40


def some_masks():
    torch.manual_seed(0)
    ids, offsets, holes = torch.arange(LENGTH) // 15, torch.tensor([0, 9, 38]), torch.rand(LENGTH, LENGTH) < 0.8
    return [
        masks.sliding_window(5),
        masks.block_diagonal([30, 10], causal=True),
        masks.documents(ids) & holes,
        masks.from_offsets(offsets, offsets + 1) & masks.causal() & holes[0],
        masks.prepare(holes[:, :1]),
        xformers.LowerTriangularMask(),
        xformers.BlockDiagonalMask.from_seqlens([30, 10]),
    ]


def assert_same(mask, original, device="cpu"):
    q = torch.randn(1, 2, LENGTH, 8, device=device)
    assert type(mask) is type(original)
    assert_close(sdpa(q, q, q, mask), textbook(*[q.double()] * 3, original.materialize(LENGTH, LENGTH, device)))


def through_a_file(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS = {
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "torch.save": through_a_file,
    "deepcopy": copy.deepcopy,
    "dtype": lambda mask: mask.to(BF16),
    "like a tensor": lambda mask: mask.to(torch.zeros(1, dtype=BF16)),
    "fully_shard": lambda mask: _apply_to_tensors(lambda tensor: tensor.to(BF16), {"mask": mask})["mask"],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_arrives_whole(way):
    for mask in some_masks():
        assert_same(WAYS[way](mask), mask)


@pytest.mark.one_family
def test_to_moves_every_tensor_and_leaves_the_original(device):
    for mask in some_masks():
        assert not dataclasses.is_dataclass(mask)  # Lightning refuses a frozen one, and takes any other apart.
        assert_same(mask.to(device=device, dtype=FP32, non_blocking=True), mask, device)
        assert b"_load_from_bytes" not in pickle.dumps(mask.to("meta"))


@pytest.mark.gpu
def test_a_mask_on_the_cpu_follows_the_inputs_and_other_masks(device):
    everywhere = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device)
    for mask in some_masks():
        assert_same(mask, mask, device)
        assert torch.equal((mask & everywhere).materialize(LENGTH, LENGTH), mask.materialize(LENGTH, LENGTH, device))


def test_a_loader_collates_the_masks_of_samples_in_its_workers():
    torch.manual_seed(0)
    samples = [
        {
            "documents": masks.documents(torch.arange(LENGTH) // size, causal=True) & (torch.rand(LENGTH) < 0.8),
            "blocks": masks.block_diagonal([size, LENGTH - size]),
            "window": masks.sliding_window(3),
        }
        for size in (7, 16, 31)
    ]
    (batch,) = DataLoader(samples, batch_size=3, num_workers=1, pin_memory=torch.cuda.is_available())
    q = torch.randn(3, 2, LENGTH, 8)
    for name, mask in batch.items():
        visible = torch.stack([sample[name].materialize(LENGTH, LENGTH) for sample in samples])[:, None]
        assert_close(sdpa(q, q, q, mask), textbook(*[q.double()] * 3, visible))
    assert batch["documents"]._ranges.is_pinned() == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([masks.causal(), masks.sliding_window(3)], "of one kind and length"),
        ([masks.documents(torch.arange(length)) for length in (4, 5)], "of one kind and length"),
        ([masks.from_offsets(torch.arange(3))] * 2, "use masks.documents"),
    ],
)
def test_masks_that_make_no_batch_are_refused(samples, message):
    with pytest.raises(ValueError, match=message):
        default_collate(samples)
