"""COCO annotation files, as Roboflow, iNaturalist's challenges and COCO Camera Traps write them, as a manifest."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from partnet.data.samples import Box
from partnet.data.table import Table, format_cell, make_table
from partnet.errors import PartnetError
from partnet.files import read_text

BOX_COLUMNS = ("bbox_x_px", "bbox_y_px", "bbox_width_px", "bbox_height_px")


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Image(_Record, extra="allow"):  # Other keys, such as location, become columns.
    id: str
    file_name: str


class _Annotation(_Record):
    image_id: str
    category_id: str
    bbox: Box | tuple[()] | None = None


class _Category(_Record):
    id: str
    name: str


class _Annotations(_Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco_table(path: Path) -> Table:
    """Return one row for each annotation."""
    try:
        content = _Annotations.model_validate_json(read_text(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise PartnetError(
            f"{path}: this is not a COCO annotation file ({'.'.join(map(str, first_error['loc'])) or 'the file'}: "
            f"{first_error['msg']}). Export the labels as CSV. Detector output goes in --boxes."
        ) from error
    images = {image.id: image for image in content.images}
    class_names = {category.id: category.name for category in content.categories}
    rows = []
    for annotation in content.annotations:
        if annotation.image_id not in images or annotation.category_id not in class_names:
            raise PartnetError(
                f"{path}: an annotation has an unlisted image_id={annotation.image_id} "
                f"or category_id={annotation.category_id}."
            )
        image = images[annotation.image_id]
        row = {key: format_cell(value) for key, value in (image.model_extra or {}).items()}
        row |= {"path": image.file_name, "label": class_names[annotation.category_id]}
        rows.append(row | dict(zip(BOX_COLUMNS, map(format_cell, annotation.bbox or ()), strict=False)))
    if not rows:
        raise PartnetError(f"{path}: it has no annotations.")
    return make_table(str(path), rows)
