from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partnet.data.samples import Sample
from partnet.training.validation_split import split_validation


def create_dataset(groups, splits=None):
    samples = [Sample("image.jpg", split=split) for split in splits or ["train"] * len(groups)]
    return SimpleNamespace(samples=samples, groups=np.array(groups))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 15), st.booleans()), min_size=2), st.floats(0, 0.9))
def test_split_keeps_groups_whole_and_every_class_in_training(rows, fraction):
    labels, groups, is_validation = map(np.array, zip(*rows, strict=True))
    dataset = create_dataset(groups, ["validation" if flag else "train" for flag in is_validation])
    training, validation = split_validation(dataset, labels, fraction, seed=0)
    assert sorted([*training, *validation]) == list(range(len(rows)))
    assert not set(groups[training]) & set(groups[validation])
    assert set(labels[training]) == set(labels)


@pytest.mark.parametrize(("fraction", "expected"), [(0.1, 4), (0.15, 6), (0.5, 20)])
def test_split_takes_fraction_of_each_class(fraction, expected):
    labels = np.arange(200) % 5
    validation = split_validation(create_dataset(range(200)), labels, fraction, seed=0).validation
    assert np.bincount(labels[validation]).tolist() == [expected] * 5


def test_provided_validation_image_with_training_copy_is_not_held_out(caplog):
    dataset = create_dataset([0, 1, 1, 2], ["train", "train", "validation", "validation"])
    assert split_validation(dataset, np.array([0, 1, 1, 1]), 0.1, seed=0).validation.tolist() == [3]
    assert "1 images of the validation split are trained on" in caplog.text
