"""Explaining one prediction: its parts, its heatmaps and similar parts of training images."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from partnet.data.images import Source
from partnet.data.resizing import load_resized_image
from partnet.data.sources import PathArgument, Reading, read_dataset
from partnet.inference.drawing import crop_sample, draw_part_boxes, overlay_heatmap
from partnet.inference.examples import Examples
from partnet.inference.heatmap import compute_heatmap
from partnet.inference.model import Model
from partnet.inference.prediction import Part, Prediction
from partnet.output_files import write_output_text
from partnet.reports.pages import render_template

PART_CROP_SIZE = 256
HEATMAP_SIZE = 480
EXAMPLES_PER_CLASS = 3


@dataclass(frozen=True)
class PartDetail:
    part: Part
    crop: Image.Image
    examples: dict[str, list[bytes]]  # JPEG crops of training images, for the label and for the runner-up.


@dataclass(frozen=True)
class Heatmaps:
    label: Image.Image
    margin: Image.Image  # The label against the runner-up.


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    image: Image.Image  # With the part boxes drawn.
    heatmaps: Heatmaps | None  # None if the model reports no evidence by region.
    present_parts: list[PartDetail]

    def render_fragment(self) -> str:
        """Return HTML for a page that already includes the style sheet."""
        return render_template("explanation.html", explanation=self)

    def render_page(self) -> str:
        """Return a self-contained HTML document."""
        return render_template("explanation_page.html", explanation=self)

    def save(self, path: PathArgument, *, overwrite: bool = False) -> None:
        """Write one HTML file that opens offline. `overwrite` allows replacing an edited or foreign file."""
        write_output_text(path, self.render_page(), overwrite=overwrite)

    def _repr_html_(self) -> str:
        return f"<style>{render_template('style.css')}</style><div class='partnet'>{self.render_fragment()}</div>"


class Explainer:
    """Creates explanations, with similar parts from the data set `examples` or from those stored in the model."""

    def __init__(self, model: Model, examples: PathArgument | None = None, *, reading: Reading = Reading()) -> None:
        self.model = model
        self._examples = Examples(model, read_dataset(examples, reading) if examples else None)

    def explain(self, photo: Source | Prediction) -> Explanation:
        """Explain a prediction, or predict an image and explain the result."""
        prediction = photo if isinstance(photo, Prediction) else self.model.predict(photo)
        class_names = prediction.label, prediction.runner_up
        present_parts = [
            PartDetail(
                part,
                crop_sample(prediction.sample, part.box, PART_CROP_SIZE),
                {name: self._examples.find_similar(part, name, EXAMPLES_PER_CLASS) for name in class_names},
            )
            for part in prediction.parts
            if part.present
        ]
        image = draw_part_boxes(
            prediction.sample,
            [part.box for part in prediction.parts],
            absent_numbers=[part.number for part in prediction.parts if not part.present],
        )
        return Explanation(prediction, image, draw_heatmaps(prediction), present_parts)


def draw_heatmaps(prediction: Prediction, max_size: int = HEATMAP_SIZE) -> Heatmaps | None:
    """Overlay both heatmaps on the sample's crop box, which may be a small part of its image."""
    if not prediction.has_evidence:
        return None
    image, evidence = load_resized_image(prediction.sample, max_size).image, prediction.evidence
    left, top, right, bottom = prediction.sample.get_crop_box(prediction.size)
    boxes = (evidence.boxes - (left, top, left, top)) * np.tile(np.divide(image.size, (right - left, bottom - top)), 2)
    label_overlay, margin_overlay = (
        overlay_heatmap(image, compute_heatmap(boxes, contributions, image.size))
        for contributions in (evidence.label_contributions, evidence.margin_contributions)
    )
    return Heatmaps(label_overlay, margin_overlay)
