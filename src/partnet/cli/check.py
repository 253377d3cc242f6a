from typing import TYPE_CHECKING

from typer import Exit

from partnet.cli import options

if TYPE_CHECKING:
    from partnet.data.validation import DuplicateGroup, ValidationReport


def check(
    data: options.DataSources,
    as_json: options.Json = False,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    split_column: options.SplitColumn = None,
    root: options.Root = None,
    boxes: options.Boxes = None,
) -> None:
    """Validate a data set before training, and list its classes."""
    import json
    from dataclasses import asdict

    import partnet
    from partnet.progress import print_text

    report = partnet.check(data, reading=partnet.Reading(path_column, label_column, root, boxes, split_column))
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        print_text(_format_report(report))
    if report.blocks_training:
        raise Exit(1)


def _format_report(report: ValidationReport) -> str:
    from partnet.data.validation import format_class_counts

    sections = {
        "Invalid rows": report.bad_rows,
        "Unreadable files": report.unreadable,
        "Duplicates": list(map(_format_duplicates, report.duplicates)),
        "Small classes": [f"{name}: {count} training images" for name, count in report.thin_categories.items()],
        "Names that differ only in case or spacing": [", ".join(map(repr, names)) for names in report.similar_names],
        "Warnings": report.notices,
    }
    verdict = "" if any(sections.values()) else " Found nothing wrong."
    lines = [f"{report.photos:,} images in {report.categories:,} classes.{verdict}"]
    if report.classes:
        lines.append(format_class_counts(report.classes))
        lines.append(f"Splits: {', '.join(f'{name} ({count:,})' for name, count in report.splits.items())}")
    lines += ["\n  ".join([f"\n{title} ({len(items):,})", *items]) for title, items in sections.items() if items]
    return "\n".join(lines)


def _format_duplicates(group: DuplicateGroup) -> str:
    conflicts = [name for name, values in (("splits", group.splits), ("classes", group.labels)) if len(values) > 1]
    kind = "Identical files" if group.exact else "Near-duplicates"
    return "\n    ".join([kind + (f", across {' and '.join(conflicts)}:" if conflicts else ":"), *group.paths])
