"""The column names that manifests use, and how names are compared."""

from collections.abc import Iterable
from functools import lru_cache

from partnet.data.samples import Split, normalize_text

# Each tuple lists alternatives in order of preference. Letter case, spaces and punctuation are ignored.
PATH_COLUMNS = (
    *("path", "file_path", "image_path", "img_path", "file_paths", "file_name", "file", "fname", "image"),
    *("image_name", "image_file", "image_id", "img", "photo", "image_url", "id", "name"),
)
LABEL_COLUMNS = (
    *("label", "labels", "class", "class_name", "category", "species", "scientific_name", "common_name", "choice"),
    *("breed", "target"),
)
# Timelapse and camtrapR store the directory apart from the file name.
DIRECTORY_COLUMNS = ("relative_path", "directory", "folder", "subdirectory")
SPLIT_COLUMNS = ("split", "data_set", "set", "subset", "partition")
# Boolean columns, with the split that true and false denote.
SPLIT_FLAG_COLUMNS: dict[str, tuple[Split, Split]] = {
    **dict.fromkeys(["is_valid", "is_val", "is_validation"], ("validation", "train")),
    **dict.fromkeys(["is_test", "test"], ("test", "train")),
    **dict.fromkeys(["is_train", "is_training", "is_training_image", "is_training_img"], ("train", "test")),
}
TIMESTAMP_COLUMNS = (
    *("timestamp", "date_time", "date_time_original", "capture_time", "date_captured", "time_observed_at"),
    *("event_date", "observed_on", "date"),
)
TIME_OF_DAY_COLUMNS = ("time", "event_time")
REVIEW_STATUS_COLUMN, PROPOSED_LABEL_COLUMN = "review_status", "proposed_label"
# These mark a table that partnet wrote, whose labels are predictions or the labels under suspicion.
PREDICTION_COLUMNS = ("runner_up", "predicted_runner_up", "looks_like")
# What spreadsheets, R and pandas write for an empty number or date. In a label, these are text.
MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "nat", "null", "none"}

BOX_PREFIXES = ("bbox_", "box_", "bb_", "bounding_box_", "")
BOX_UNIT_SUFFIXES = {
    "": None,
    **dict.fromkeys(["_norm", "_normalized", "_rel"], None),
    **dict.fromkeys(["_px", "(px)", "_pixels"], "pixels"),
    **dict.fromkeys(["_percent", "_pct", "%", "(%)"], "percent"),
}
BOX_COLUMNS = {
    ("left", "top", "right", "bottom"): "corners",
    ("xmin", "ymin", "xmax", "ymax"): "corners",  # Pascal VOC, Open Images, Roboflow
    ("x1", "y1", "x2", "y2"): "corners",
    ("x0", "y0", "x1", "y1"): "corners",
    ("xtl", "ytl", "xbr", "ybr"): "corners",  # CVAT
    ("x_center", "y_center", "width", "height"): "center",  # YOLO
    ("x_center", "y_center", "w", "h"): "center",
    ("center_x", "center_y", "width", "height"): "center",
    ("cx", "cy", "width", "height"): "center",
    ("cx", "cy", "w", "h"): "center",
    ("xc", "yc", "w", "h"): "center",
    ("left", "top", "width", "height"): "size",
    ("x", "y", "w", "h"): "size",
    ("x", "y", "width", "height"): "size",  # With a prefix: Camtrap DP, makesense.ai
    ("xmin", "ymin", "w", "h"): "size",
    ("xmin", "ymin", "width", "height"): "size",
}
PACKED_BOX_COLUMN = "bbox"  # COCO's [x, y, width, height] in one cell.
# Label Studio writes these beside boxes that are percentages.
PERCENT_MARKER_COLUMNS = ("original_width", "original_height")


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return the form in which `File name`, `file_name` and `fileName` are equal."""
    return "".join(character for character in normalize_text(name).casefold() if character not in " \t\n\xa0_-.")


def find_column(names: Iterable[str], column_name: str) -> list[str]:
    """Return the elements of `names` that match `column_name`."""
    key = normalize_column_name(column_name)
    return [name for name in names if normalize_column_name(name) == key]


def find_known_columns(names: Iterable[str], alternatives: Iterable[str]) -> list[str]:
    """Return the elements of `names` that match any of `alternatives`, in the order of `alternatives`."""
    by_key = {normalize_column_name(name): name for name in names}
    return [by_key[key] for key in map(normalize_column_name, alternatives) if key in by_key]
