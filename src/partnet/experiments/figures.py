"""The paper's figures: each detector's best region, the background detector's included."""

from PIL import Image

from partnet.data.groups import IndexedDataset
from partnet.data.samples import Sample
from partnet.experiments.catalog import Study
from partnet.inference.drawing import draw_contact_sheet
from partnet.inference.model import Model

FIGURE_IMAGE_COUNT = 12


def select_figure_samples(study: Study, model: Model, test_set: IndexedDataset) -> list[Sample]:
    """Figure 7 samples the test set evenly. Figure 6 takes the errors whose true class has the lowest probability."""
    if study.name == "7":
        return test_set.samples[:: max(1, len(test_set.samples) // FIGURE_IMAGE_COUNT)][:FIGURE_IMAGE_COUNT]
    errors = [one for one in model.to_float32().predict_samples(test_set.samples) if one.label != one.sample.label]
    errors.sort(key=lambda one: one.probabilities.get(one.sample.label, 0))
    return [one.sample for one in errors[:FIGURE_IMAGE_COUNT]]


def draw_figure(model: Model, samples: list[Sample]) -> Image.Image:
    return draw_contact_sheet([one.draw(background=True) for one in model.to_float32().predict_many(samples)])
