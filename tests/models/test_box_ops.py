import numpy as np
import pytest
import torch
from PIL import Image

from partnet.data.resizing import load_resized_image, pad_images
from partnet.data.samples import Sample
from partnet.models.box_ops import FeatureGrid, ImageBatch, crop_and_resize, flip_boxes, get_full_box, get_square_box


def create_image_batch(resized, size):
    pixels = torch.empty(1, size, size, 3, dtype=torch.uint8)
    image_sizes = pad_images(pixels.numpy(), [resized])
    return ImageBatch(pixels.permute(0, 3, 1, 2), torch.from_numpy(image_sizes))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("box", [None, (500, 300, 1300, 900)])
@pytest.mark.parametrize(
    "get_crop_boxes", [get_full_box, get_square_box, lambda image_sizes: flip_boxes(get_square_box(image_sizes, 0.3))]
)
def test_grid_boxes_convert_back_to_original_pixels(tmp_path, suffix, box, get_crop_boxes):
    mark = (700, 400, 1000, 640)
    image = Image.new("RGB", (2000, 1200))
    image.paste("white", mark)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / f"image.{suffix}", exif=exif)

    resized = load_resized_image(Sample(tmp_path / f"image.{suffix}", box=box), 250)
    images = create_image_batch(resized, 250)
    crop_boxes = get_crop_boxes(images.image_sizes)
    rows, columns = torch.nonzero(crop_and_resize(images, crop_boxes, 200)[0, 0] > 127, as_tuple=True)
    grid_boxes = torch.stack([columns.min(), rows.min(), columns.max(), rows.max()])[None, None]
    canvas_boxes = FeatureGrid(crop_boxes, 200).to_canvas(grid_boxes)
    assert resized.to_original(canvas_boxes.numpy())[0, 0] == pytest.approx(mark, abs=8)
    assert torch.equal(FeatureGrid(crop_boxes, 200).to_grid(canvas_boxes), grid_boxes)


def test_crop_never_reads_the_padding():
    images = create_image_batch(load_resized_image(Sample(np.full((7, 30, 3), 200, np.uint8)), 64), 64)
    torch.testing.assert_close(
        crop_and_resize(images, get_full_box(images.image_sizes), 48), torch.full((1, 3, 48, 48), 200.0)
    )
