"""Look-alike creatures, drawn so that only their eye mask, wing badge and tail tell them apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from partnet.data.samples import Box

WIDTH, HEIGHT = 448, 336
OVERSAMPLING = 2
# Each class has its own color on those three parts. Body color, pose, size and background are random.
CLASS_COLORS = {
    "scarlet": (215, 35, 35),
    "teal": (0, 175, 185),
    "golden": (245, 215, 30),
    "violet": (140, 50, 200),
    "blue": (35, 80, 225),
    "rosy": (245, 110, 180),
}

type Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Creature:
    image: Image.Image
    parts: list[Box]  # Where the mask, the badge and the tail were drawn.


def write_demo_set(directory: Path, training_count: int, test_count: int, seed: int = 0) -> dict[Path, list[Box]]:
    """Write split directories with these image counts for each class, and return each image's part boxes."""
    generator, part_boxes = np.random.default_rng(seed), {}
    for split, count in (("train", training_count), ("test", test_count)):
        for class_name in CLASS_COLORS:
            (directory / split / class_name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                creature, path = (
                    draw_creature(class_name, generator),
                    directory / split / class_name / f"{index:03d}.jpg",
                )
                creature.image.save(path, quality=92)
                part_boxes[path] = creature.parts
    return part_boxes


def draw_creature(class_name: str, generator: np.random.Generator) -> Creature:
    image = _draw_background(generator)
    draw = ImageDraw.Draw(image)
    to_pixels = _sample_pose(generator)
    part_color = CLASS_COLORS[class_name]
    body_color = np.array([125, 105, 90]) + generator.integers(-25, 26) + generator.integers(-8, 9, 3)

    def draw_polygon(points: Points, color: tuple[int, ...] | np.ndarray) -> Box:
        corners = to_pixels(points)
        draw.polygon(corners.flatten().tolist(), fill=tuple(map(int, color)))
        left, top, right, bottom = np.concatenate([corners.min(axis=0), corners.max(axis=0)]) / OVERSAMPLING
        return left, top, right, bottom

    for x in (-0.1, 0.12):
        draw_polygon(
            [(x, 0.3), (x + 0.04, 0.3), (x + 0.04, 0.62), (x + 0.14, 0.66), (x - 0.04, 0.66), (x, 0.6)], (60, 45, 35)
        )
    draw_polygon([(-0.5, -0.12), (-0.9, -0.2), (-0.9, 0.06), (-0.5, 0.14)], body_color - 20)
    tail = draw_polygon([(-0.82, -0.19), (-1.16, -0.3), (-1.08, -0.08), (-1.16, 0.14), (-0.82, 0.07)], part_color)
    draw_polygon(_get_ellipse(0, 0, 0.64, 0.4), body_color)
    draw_polygon(_get_ellipse(-0.1, 0, 0.42, 0.24), body_color - 30)
    badge = draw_polygon(_get_ellipse(-0.06, 0.02, 0.16, 0.14), part_color)
    draw_polygon([(0.82, -0.48), (1.08, -0.38), (0.82, -0.3)], (50, 45, 40))
    draw_polygon(_get_ellipse(0.6, -0.4, 0.28, 0.26), body_color + 15)
    mask = draw_polygon(_get_ellipse(0.66, -0.42, 0.18, 0.15), part_color)
    draw_polygon(_get_ellipse(0.7, -0.45, 0.07, 0.07), (250, 250, 250))
    draw_polygon(_get_ellipse(0.72, -0.45, 0.04, 0.04), (10, 10, 10))
    return Creature(image.reduce(OVERSAMPLING), [mask, badge, tail])


def _sample_pose(generator: np.random.Generator) -> Callable[[Points], np.ndarray]:
    """A random size, tilt, direction and position, as a map from the creature's coordinates to pixels."""
    size, tilt, facing = generator.uniform(90, 125), generator.uniform(-0.35, 0.35), generator.choice([-1, 1])
    rotation = np.array([[math.cos(tilt), math.sin(tilt)], [-math.sin(tilt), math.cos(tilt)]]) * (int(facing), 1)
    center = generator.uniform((1.25 * size, 0.95 * size), (WIDTH - 1.25 * size, HEIGHT - 0.8 * size))
    return lambda points: (np.array(points) @ rotation * size + center) * OVERSAMPLING


def _get_ellipse(x: float, y: float, x_radius: float, y_radius: float) -> Points:
    return [(x + x_radius * math.cos(angle), y + y_radius * math.sin(angle)) for angle in np.linspace(0, math.tau, 40)]


def _draw_background(generator: np.random.Generator) -> Image.Image:
    """A vertical gradient from sky to grass, in random tints."""
    sky, grass = (tuple(generator.integers(-15, 16, 3) + base) for base in ((205, 225, 235), (150, 190, 140)))
    gradient = ImageOps.colorize(Image.linear_gradient("L"), sky, grass)
    return gradient.resize((WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING), Image.Resampling.BILINEAR)
