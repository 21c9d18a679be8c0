"""The hand-off's copy kernel against plain indexing."""

import torch


def test_only_the_named_blocks_are_copied(kernels):
    from tokentide.engine.cuda.block_copy import copy_blocks

    torch.manual_seed(0)
    source, target = (torch.randn(3, n, 9000).to(kernels.device, kernels.dtype) for n in (5, 7))
    expected = target.clone()
    expected[:, [6, 0, 3]] = source[:, [1, 4, 0]]
    copy_blocks(source, target, [(1, 6), (4, 0), (0, 3)])
    assert torch.equal(target, expected)
