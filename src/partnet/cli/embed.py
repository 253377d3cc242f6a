import logging
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from partnet.cli import options, prediction_options
from partnet.errors import format_list

logger = logging.getLogger(__name__)


def embed(
    model: options.ModelPath,
    images: prediction_options.Images,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.npz", help="Holds the arrays embeddings, paths and boxes.")
    ],
    overwrite: prediction_options.Overwrite = False,
    path_column: options.PathColumn = "path",
    root: options.Root = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
    float32: options.Float32 = False,
) -> None:
    """Save a feature vector for each image, for search, clustering or another classifier."""
    import numpy as np

    import partnet
    from partnet.data.sources import read_inputs
    from partnet.output_files import check_output, write_output
    from partnet.progress import track_progress

    images = [path.expanduser() for path in images]
    output = check_output(output, overwrite=overwrite, suffixes=(".npz",), inputs=images)
    loaded_model = partnet.load(model, device=device, precision="float32" if float32 else "auto")
    prediction_options.check_images_exist(images)
    samples = list(read_inputs(images, partnet.Reading(path_column, root=root, boxes=boxes)))
    embedded_samples, embeddings, errors = [], [], []
    with track_progress("Embedding", len(samples)) as advance:
        for sample, result in zip(samples, loaded_model.embed_samples(samples), strict=True):
            if isinstance(result, np.ndarray):
                embedded_samples.append(sample)
                embeddings.append(result)
            elif not sample.skip_reason:
                errors.append(result.error)
            advance(1)
    if embeddings:
        with write_output(output, overwrite=overwrite) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file,
                embeddings=np.stack(embeddings),
                paths=np.array([sample.name for sample in embedded_samples]),
                boxes=np.array([sample.box or (0, 0, 1, 1) for sample in embedded_samples], np.float32),
            )
        logger.info(f"Saved {output}: {len(embeddings):,} embeddings of {len(embeddings[0]):,} dimensions.")
    if errors or not embeddings:
        missing_count = len(samples) - len(embeddings)
        logger.error(f"Error: {missing_count:,} of {len(samples):,} images got no embedding.\n{format_list(errors)}")
        raise Exit(1)
