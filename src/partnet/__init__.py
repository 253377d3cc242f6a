"""Fine-grained image classification that shows the parts each prediction rests on."""

import importlib
from typing import TYPE_CHECKING, Any

from partnet.errors import PartnetError, PhotoError

if TYPE_CHECKING:
    from partnet.comparison import Comparison
    from partnet.comparison import compare_models as compare
    from partnet.data.class_lists import Taxonomy
    from partnet.data.sources import Reading
    from partnet.data.validation import check
    from partnet.delivery.counts import count_predictions
    from partnet.delivery.sidecars import write_sidecars
    from partnet.delivery.sorting import sort_images
    from partnet.delivery.tables import to_dataframe, write_predictions
    from partnet.evaluation.saved_predictions import evaluate_answers
    from partnet.evaluation.scoring import Evaluation
    from partnet.experiments.runner import reproduce
    from partnet.export.exporting import export_onnx
    from partnet.inference.heatmap import Evidence
    from partnet.inference.model import Model
    from partnet.inference.prediction import Failure, Part, Prediction
    from partnet.loading import load
    from partnet.reports.evaluation_report import write_report
    from partnet.reports.explanation import Explainer
    from partnet.training.pipeline import train

__all__ = [
    "Comparison",
    "Evaluation",
    "Evidence",
    "Explainer",
    "Failure",
    "Model",
    "Part",
    "PartnetError",
    "PhotoError",
    "Prediction",
    "Reading",
    "Taxonomy",
    "check",
    "compare",
    "count_predictions",
    "evaluate_answers",
    "export_onnx",
    "load",
    "reproduce",
    "sort_images",
    "to_dataframe",
    "train",
    "write_predictions",
    "write_report",
    "write_sidecars",
]

# Imported on first use, so that `partnet --help` does not wait for torch.
_DEFINITIONS = {
    "Comparison": "comparison.Comparison",
    "Evaluation": "evaluation.scoring.Evaluation",
    "Evidence": "inference.heatmap.Evidence",
    "Explainer": "reports.explanation.Explainer",
    "Failure": "inference.prediction.Failure",
    "Model": "inference.model.Model",
    "Part": "inference.prediction.Part",
    "Prediction": "inference.prediction.Prediction",
    "Reading": "data.sources.Reading",
    "Taxonomy": "data.class_lists.Taxonomy",
    "check": "data.validation.check",
    "compare": "comparison.compare_models",
    "count_predictions": "delivery.counts.count_predictions",
    "evaluate_answers": "evaluation.saved_predictions.evaluate_answers",
    "export_onnx": "export.exporting.export_onnx",
    "load": "loading.load",
    "reproduce": "experiments.runner.reproduce",
    "sort_images": "delivery.sorting.sort_images",
    "to_dataframe": "delivery.tables.to_dataframe",
    "train": "training.pipeline.train",
    "write_predictions": "delivery.tables.write_predictions",
    "write_report": "reports.evaluation_report.write_report",
    "write_sidecars": "delivery.sidecars.write_sidecars",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINITIONS:
        raise AttributeError(f"module 'partnet' has no attribute '{name}'")
    module, _, attribute = _DEFINITIONS[name].rpartition(".")
    return getattr(importlib.import_module(f"partnet.{module}"), attribute)


def __dir__() -> list[str]:
    return __all__
