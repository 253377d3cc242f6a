"""The data of the report's line charts. `components.html` draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from partnet.serialization.history import EpochRecord

MAX_TICK_INTERVALS = 5

type Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]

    def normalize_value(self, value: float) -> float:
        """Map the first tick to 0 and the last to 1."""
        return round((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 4)


@dataclass(frozen=True)
class Chart:
    x_axis: Axis
    y_axis: Axis
    series: dict[str, Points]


def create_axis(title: str, values: Sequence[float], min_step: float = 1e-3) -> Axis:
    """Create an axis that covers `values`, with ticks at multiples of 1, 2 or 5 times a power of ten."""
    low, high = min(values), max(values)
    raw_step = max((high - low) / MAX_TICK_INTERVALS, min_step)
    power = 10 ** math.floor(math.log10(raw_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= raw_step)
    last_index = math.ceil(high / step)
    first_index = min(math.floor(low / step), last_index - 1)
    return Axis(title, [round(index * step, 6) for index in range(first_index, last_index + 1)])


def create_line_chart(x_title: str, y_title: str, series: dict[str, Points]) -> Chart:
    """Create a chart over integer x values. Series with no points are omitted."""
    x_values, y_values = zip(*(point for points in series.values() for point in points), strict=True)
    nonempty_series = {name: points for name, points in series.items() if points}
    return Chart(create_axis(x_title, x_values, 1), create_axis(y_title, y_values, 0.01), nonempty_series)


def create_history_charts(history: Sequence[EpochRecord]) -> dict[str, list[Chart]]:
    """Return the loss chart and the accuracy chart of each training stage."""

    def get_points(stage: str, column: str) -> Points:
        values = ((record.epoch, getattr(record, column)) for record in history if record.stage == stage)
        return [(epoch, value) for epoch, value in values if value is not None and math.isfinite(value)]

    columns = ("Loss", "loss", "validation_loss"), ("Accuracy, %", "train_accuracy", "validation_accuracy")
    return {
        stage: [
            create_line_chart("Epoch", title, {"training": points, "validation": get_points(stage, validation)})
            for title, training, validation in columns
            if (points := get_points(stage, training))
        ]
        for stage in dict.fromkeys(record.stage for record in history)
    }
