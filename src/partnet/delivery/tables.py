"""Predictions from Python as a file or a pandas DataFrame."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from partnet.delivery.megadetector import MegaDetectorWriter
from partnet.delivery.outcomes import Result, to_record
from partnet.errors import PartnetError
from partnet.inference.prediction import Failure, Prediction
from partnet.inference.writers import TABLE_SUFFIXES, tabulate_records, write_records
from partnet.output_files import PathArgument, check_output

if TYPE_CHECKING:
    import pandas

OUTPUT_SUFFIXES = (*TABLE_SUFFIXES, ".json")


def write_predictions(
    results: Iterable[Prediction | Failure],
    path: PathArgument,
    *,
    root: PathArgument | None = None,
    overwrite: bool = False,
) -> None:
    """Write the file that `partnet predict -o` writes: .csv, .jsonl, or .json in MegaDetector's format.

    Args:
        root: The directory that the paths in a .json file are relative to. By default, the deepest that all share.
        overwrite: Replace a file that was edited, or that partnet did not write.
    """
    path = check_output(path, overwrite=overwrite, suffixes=OUTPUT_SUFFIXES)
    if path.suffix.lower() != ".json":
        write_records(path, [result.as_json() for result in results], overwrite=overwrite)
        return
    writer = MegaDetectorWriter()
    for result in results:
        writer.add(result.as_json(), result.sample.detector_result)
    writer.write(path, Path(root).expanduser() if root else None, overwrite=overwrite)


def to_dataframe(results: Result | Iterable[Result]) -> pandas.DataFrame:
    """Return one row per result, with the columns of `partnet predict`'s CSV. This needs pandas."""
    try:
        import pandas
    except ImportError as error:
        raise PartnetError(f"to_dataframe needs pandas ({error}). Run: pip install pandas") from error
    items = [results] if isinstance(results, Prediction | Failure | dict) else results
    columns, rows = tabulate_records(list(map(to_record, items)))
    return pandas.DataFrame(list(rows), columns=columns)
