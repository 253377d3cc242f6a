import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from partnet.cli import options
from partnet.cli.train import print_trained
from partnet.errors import PartnetError

logger = logging.getLogger(__name__)

MARKER_FILE = ".partnet-demo"
DEFAULT_DIRECTORY = Path("partnet-demo")


def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")] = DEFAULT_DIRECTORY,
    device: options.Device = None,
) -> None:
    """Draw look-alike creatures, train on them, and show the parts found."""
    import partnet
    from partnet.data.demo import write_demo_set
    from partnet.inference.drawing import draw_contact_sheet

    if output.exists() and any(output.iterdir()) and not (output / MARKER_FILE).exists():
        raise PartnetError(f"{output}: this directory holds other files. Name a new one with -o.")
    (output / "parts").mkdir(parents=True, exist_ok=True)
    (output / MARKER_FILE).touch()
    image_directory = output / "photos"
    logger.info("Drawing six classes of creature, which differ only in the color of the eye mask, wing badge and tail.")
    paths = write_demo_set(image_directory, training_count=25, test_count=10)
    model = partnet.train(image_directory, output / "model", overwrite=True, device=device)
    print_trained(model)
    evaluation = model.evaluate(image_directory)
    print(f"Top-1 on {evaluation.photos} test images: {evaluation.top1:.1f}%.")

    drawings = []
    for prediction in model.predict_many([path for path in paths if path.parts[-3] == "test"][::5]):
        drawings.append(prediction.draw())
        drawings[-1].save(output / "parts" / "-".join(prediction.sample.path.parts[-2:]))
    draw_contact_sheet(drawings).save(output / "parts.png")
    print(f"Open {output / 'parts.png'} to see the parts that it found. {output / 'parts'} has each drawing.")
    print("Next, put your own images in a directory for each class, and run: partnet train DIRECTORY -o MODEL")
