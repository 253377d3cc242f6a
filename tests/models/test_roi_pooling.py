import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_pool

from partnet.models.roi_pooling import roi_max_pool


@given(st.integers(1, 28), st.integers(1, 4), st.integers(0, 99))
def test_roi_max_pool_matches_torchvision_values_and_gradients(grid_size, bins, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(2, 3, grid_size, grid_size, generator=generator, dtype=torch.float64, requires_grad=True)
    boxes = torch.randint(grid_size, (2, 12, 2, 2), generator=generator).sort(dim=2).values.flatten(2)
    boxes[:, 0] = torch.tensor([0, 0, grid_size - 1, grid_size - 1])

    actual = roi_max_pool(features.permute(0, 2, 3, 1), boxes, bins).flatten(0, 1).permute(0, 3, 1, 2)
    expected = roi_pool(features, list(boxes.double()), bins)
    assert torch.equal(actual, expected)
    without_gradients = roi_max_pool(features.detach().permute(0, 2, 3, 1), boxes, bins)
    assert torch.equal(without_gradients.flatten(0, 1).permute(0, 3, 1, 2), expected)
    upstream = torch.randn(expected.shape, generator=generator, dtype=torch.float64)
    torch.testing.assert_close(*(torch.autograd.grad(pooled, features, upstream) for pooled in (actual, expected)))


def test_roi_max_pool_keeps_channel_order_across_chunks():
    features, boxes = torch.randn(1, 400, 28, 28), torch.tensor([[[0, 0, 27, 27], [3, 5, 9, 20]]])
    actual = roi_max_pool(features.permute(0, 2, 3, 1), boxes, 3)[0].permute(0, 3, 1, 2)
    assert torch.equal(actual, roi_pool(features, list(boxes.float()), 3))
