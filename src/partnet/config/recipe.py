"""The recipe schema: the hyperparameters of a training run. docs/recipes.md defines each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from partnet.config.architecture import Architecture, Precision, Settings

type Fraction = Annotated[float, Field(ge=0, lt=1)]


class Solving(Settings):
    """Cross-validation and the cascade, for a frozen backbone."""

    folds: Annotated[int, Field(ge=2, le=20)] = 5
    doubt: Annotated[float, Field(ge=0, le=1)] = 0.3
    steps: NonNegativeInt = 200


class Descent(Settings):
    """The optimizer and training loop that all gradient-trained stages share."""

    optimizer: Literal["sgd", "adamw"] = "sgd"
    batch: PositiveInt = 128
    device_batch: PositiveInt = 16
    backbone_rate: NonNegativeFloat = 1e-3
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    freeze_batch_norm: bool = False
    validation: Fraction = 0.1
    check_convergence: bool = True
    compile: bool = False


class Stage(Settings):
    """The length and learning rate schedule of one gradient-trained stage."""

    epochs: PositiveInt = 160
    rate: PositiveFloat = 0.1
    drops: tuple[Fraction, ...] = (0.5, 0.75)


class PartNetStage(Stage):
    dropout: Fraction = 0.5
    svb: bool = True


class PartStage(Stage):
    epochs: PositiveInt = 30
    drops: tuple[Fraction, ...] = (1 / 3, 2 / 3)
    best: PositiveInt = 50
    crops: PositiveInt = 50


class Finetune(Settings):
    """Fine-tuning of the main backbone, starting from the solution of method='solve'."""

    enabled: bool = False
    epochs: NonNegativeInt = 0
    rate: PositiveFloat = 1e-4
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 0.8
    weight_decay: NonNegativeFloat = 0.05
    batch: PositiveInt = 32
    device_batch: NonNegativeInt = 0
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.15
    early_stopping_epochs: PositiveInt = 20
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.35
    color_jitter: Fraction = 0.3


class Recipe(Settings):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    method: Literal["solve", "descend"] = "descend"
    pretrained: bool = True
    precision: Precision = "auto"
    network: Architecture
    solving: Solving = Solving()
    finetune: Finetune = Finetune()
    descent: Descent = Descent()
    image: Stage = Stage()
    partnet: PartNetStage = PartNetStage()
    parts: PartStage = PartStage()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        network = self.network
        if self.method == "solve" and (not network.frozen or network.hidden or "parts" in network.members):
            raise ValueError(
                "method='solve' requires network.frozen=true, network.hidden=0 and no 'parts' in network.members. "
                "To train by gradient descent, choose another recipe"
            )
        if self.method == "descend" and "closer" in network.members:
            raise ValueError("method='descend' does not train a cascade: remove 'closer' from network.members")
        if self.finetune.enabled and (
            self.method != "solve" or "partnet" not in network.members or network.proposer != "dpp"
        ):
            raise ValueError(
                "finetune.enabled=true requires method='solve', network.proposer='dpp' and 'partnet' in network.members"
            )
        return self
