import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from partnet.config.architecture import PAPER_EXTENTS
from partnet.models.proposals import DiscretizedProposals, sample_by_area, select_extents


def compute_proposals_by_loop(features, cells, extents):
    channels, grid_size, _ = features.shape
    peaks = [divmod(int(features[channel].argmax()), grid_size) for channel in range(channels)]
    cell_ranges = [range(i * grid_size // cells, (i + 1) * grid_size // cells) for i in range(cells)]
    boxes = []
    for rows in cell_ranges:
        for columns in cell_ranges:
            cell = [(y, x) for y in rows for x in columns]
            y, x = max(cell, key=peaks.count)
            if (y, x) not in peaks:
                y, x = max(cell, key=lambda location: features[:, location[0], location[1]].sum())
            boxes += [
                [max(x - a, 0), max(y - b, 0), min(x + a, grid_size - 1), min(y + b, grid_size - 1)] for a, b in extents
            ]
    return boxes


@given(st.integers(4, 14), st.integers(1, 4), st.integers(1, 40), st.integers(0, 99))
def test_dpp_matches_loop_reference_including_ties(grid_size, cells, channels, seed):
    features = torch.randint(
        6, (2, channels, grid_size, grid_size), generator=torch.Generator().manual_seed(seed)
    ).float()
    extents = [(1, 1), (2, 5)]
    proposer = DiscretizedProposals(grid_size, cells, torch.tensor(extents))
    boxes, valid_mask = proposer(features.flatten(2).transpose(1, 2), torch.arange(grid_size * grid_size).expand(2, -1))
    assert boxes.tolist() == [compute_proposals_by_loop(feature_map, cells, extents) for feature_map in features]
    assert valid_mask.all()


def test_dpp_marks_cell_without_tokens_invalid():
    proposer = DiscretizedProposals(4, 2, torch.tensor([(1, 1)]))
    boxes, valid_mask = proposer(torch.tensor([[[1.0], [2.0]]]), torch.tensor([[5, 15]]))
    assert valid_mask.tolist() == [[True, False, False, True]]
    assert boxes[valid_mask].tolist() == [[0, 0, 2, 2], [2, 2, 3, 3]]


@pytest.mark.parametrize(("cells", "region_count"), [(4, 448), (7, 1372)])
def test_dpp_region_count_matches_paper_and_release(cells, region_count):
    proposer = DiscretizedProposals(28, cells, select_extents(PAPER_EXTENTS, 0, 28))
    assert proposer(torch.rand(1, 784, 8), torch.arange(784)[None])[0].shape == (1, region_count, 4)


def test_select_extents_spans_areas_and_scales_with_grid():
    assert select_extents(PAPER_EXTENTS, 3, 28).tolist() == [[1, 1], [8, 4], [10, 10]]
    assert select_extents(PAPER_EXTENTS, 3, 7).tolist() == [[1, 1], [2, 1], [3, 3]]


def test_sample_by_area_samples_evenly_or_repeats():
    boxes = torch.tensor([[0, 0, grid_size, grid_size] for grid_size in (5, 1, 4, 2, 3)])
    assert sample_by_area(boxes, 3)[:, 2].tolist() == [1, 3, 5]
    assert sample_by_area(boxes[:2], 4)[:, 2].tolist() == [1, 1, 5, 5]
