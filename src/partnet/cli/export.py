"""`partnet export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from partnet.cli import options


def export(
    model: options.ModelPath,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")],
    float32: options.Float32 = False,
    check_images: Annotated[
        list[Path] | None,
        Option(metavar="PHOTOS", help="Compare the file with the model on these images, not on synthetic ones."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that partnet did not write.")] = False,
) -> None:
    """Write a model as one ONNX file, and compare it with the model."""
    import partnet
    from partnet.progress import print_text

    loaded = partnet.load(model, device="cpu", precision="float32" if float32 else "auto")
    agreement = partnet.export_onnx(loaded, output, overwrite=overwrite, check_images=check_images or ())
    print_text(f"Saved {output} in {loaded.precision}. {agreement}")
