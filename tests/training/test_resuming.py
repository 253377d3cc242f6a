"""The cache: resuming, reuse, corruption and disk space."""

import itertools
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import (
    COLORS,
    TINY,
    TINY_PAPER,
    assert_same_weights,
    build_command,
    run_command,
    to_set_options,
    write_image,
)

import partnet
from partnet.cache import get_cache_directory
from partnet.training import feature_cache, loop

FROZEN_PAPER = TINY_PAPER | {"network.frozen": True, "descent.optimizer": "adamw"}


def patch_write_entry(monkeypatch, after_write):
    """Call `after_write(path)` after each cache write, from whichever module it comes."""
    write_entry = feature_cache.write_entry

    def write_and_notify(path, tensors):
        write_entry(path, tensors)
        after_write(path)

    for name, module in list(sys.modules.items()):
        if name.startswith("partnet.training.") and hasattr(module, "write_entry"):
            monkeypatch.setattr(module, "write_entry", write_and_notify)


@pytest.mark.parametrize(
    ("recipe", "settings", "writes_per_attempt"),
    [("default", TINY, 5), ("paper-resnet34", TINY_PAPER, 5), ("paper-resnet34", FROZEN_PAPER, 7)],
    ids=["default", "paper", "frozen paper"],
)
def test_interrupted_run_resumes_to_the_same_weights(
    discs, empty_cache, monkeypatch, recipe, settings, writes_per_attempt
):
    expected = partnet.train(discs, recipe=recipe, settings=settings, device="cpu")
    empty_cache()
    write_counter = itertools.count(1)

    def interrupt_periodically(path):
        if next(write_counter) % writes_per_attempt == 0:
            raise KeyboardInterrupt

    patch_write_entry(monkeypatch, interrupt_periodically)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    for interruption_count in range(50):  # noqa: B007
        try:
            resumed = partnet.train(discs, recipe=recipe, settings=settings, device="cpu")
            break
        except KeyboardInterrupt:
            continue
    assert interruption_count >= 6
    assert_same_weights(expected, resumed)


def test_killed_command_resumes_in_two_concurrent_runs(discs, tmp_path, empty_cache):
    settings = TINY_PAPER | {"partnet.epochs": 8}
    expected = partnet.train(discs, recipe="paper-resnet34", settings=settings, device="cpu")
    empty_cache()
    arguments = ["train", discs, "--recipe=paper-resnet34", "--device=cpu", *to_set_options(settings), "-o"]
    with subprocess.Popen(build_command(*arguments, tmp_path / "a")) as process:
        while not list(get_cache_directory().glob("stages/[!.]*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not list(tmp_path.iterdir())

    with ThreadPoolExecutor() as pool:
        for name, result in zip(
            "ab", pool.map(lambda name: run_command(*arguments, tmp_path / name), "ab"), strict=True
        ):
            assert "reused from the cache" in result.stderr
            assert_same_weights(expected, partnet.load(tmp_path / name, precision="float32"))


@pytest.fixture
def count_computed_images(monkeypatch):
    """Return a function that trains, and counts the distinct images whose features it had to compute."""
    digests = set()
    patch_write_entry(monkeypatch, lambda path: digests.add(path.name) if "images" in path.parts else None)

    def train_and_count(data, settings=None):
        digests.clear()
        # With 'auto', new images can change the selected view, whose features are then computed for every image.
        partnet.train(data, settings=TINY | {"network.view": "subject"} | (settings or {}))
        return len(digests)

    return train_and_count


def test_only_new_or_changed_images_are_computed(discs, tmp_path, empty_cache, count_computed_images):
    data = shutil.copytree(discs / "train", tmp_path / "data")
    assert count_computed_images(data) == 30
    assert count_computed_images(data, {"network.detectors": 2}) == 0
    (data / "red").rename(data / "scarlet")
    write_image(data / "gray" / "new.png", (99, 99, 99))
    write_image(data / "blue" / "00.png", COLORS["blue"], seed=123)
    assert count_computed_images(data) == 2
    for settings in ({"network.tokens": 20}, {"network.canvas": 64}, {"seed": 1}):  # The seed sets the random weights.
        assert count_computed_images(data, settings) == 31


def flip_bit(content, index):
    corrupted = bytearray(content)
    corrupted[index] ^= 0x40
    return bytes(corrupted)


def test_corrupt_entries_are_computed_again(discs, empty_cache):
    expected = partnet.train(discs, settings=TINY)
    corruptions = [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: flip_bit(content, 20),  # In the header
        lambda content: flip_bit(content, len(content) // 2),
        lambda content: flip_bit(content, -5),  # The last value's exponent
    ]
    paths = sorted(get_cache_directory().glob("images/*/*/*"))[::4]
    for path, corrupt in zip(paths, itertools.cycle(corruptions)):
        path.write_bytes(corrupt(path.read_bytes()))
        assert feature_cache.read_entry(path) is None

    actual = partnet.train(discs, settings=TINY)

    image = discs / "test" / "red" / "00.png"
    assert actual.predict(image).probabilities == pytest.approx(expected.predict(image).probabilities, abs=1e-3)
    assert all(feature_cache.read_entry(path) for path in paths)


def test_full_disk_stops_the_run_before_any_cache_write(discs, empty_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(partnet.PartnetError, match=r"the disk has 1\.0 kB free.*PARTNET_CACHE"):
        partnet.train(discs, settings=TINY)
    assert not list(get_cache_directory().iterdir())


def test_clearing_the_cache_keeps_other_files(discs, empty_cache, cli):
    other_file = write_image(empty_cache() / "images" / "other.png")
    partnet.train(discs, settings=TINY)
    assert " 0 bytes" not in cli("cache").out
    cli("cache", "--clear")
    assert " 0 bytes" in cli("cache").out and other_file.exists()
