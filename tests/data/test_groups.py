import io
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import COLORS, write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from partnet import PhotoError
from partnet.data import bursts
from partnet.data.bursts import merge_similar_groups
from partnet.data.graphs import find_components
from partnet.data.groups import assign_folds, index_samples
from partnet.data.samples import Sample
from partnet.data.signatures import match_training_images


def make_scene(seed, size=(320, 240)):
    """Random texture at three scales, like a photograph's."""
    generator = np.random.default_rng(seed)
    layers = [
        np.asarray(Image.fromarray(generator.integers(0, 256, (side, side, 3), np.uint8)).resize(size)) * weight
        for side, weight in ((4, 0.5), (10, 0.35), (40, 0.15))
    ]
    return Image.fromarray(sum(layers).astype(np.uint8))


def make_fixed_camera_frame(seed, subject_size=32):
    frame = make_scene(1000)
    subject = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8))
    frame.paste(subject.resize((subject_size, subject_size)), (160 + seed % 8, 120))
    return frame


def encode_jpeg(image, quality=90, **options):
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality, **options)
    return content.getvalue()


def group_images(images, labels):
    samples = [Sample(encode_jpeg(image), str(label)) for image, label in zip(images, labels, strict=True)]
    return index_samples(samples).groups.tolist()


def test_index_samples_groups_resized_and_recompressed_copies():
    originals = [make_scene(seed) for seed in range(30)]
    copies = [
        encode_jpeg(image.resize((120 + 30 * i, 90 + 22 * i)), 30 + 4 * i) for i, image in enumerate(originals[:15])
    ]
    groups = index_samples([Sample(image) for image in originals + copies]).groups
    assert groups.tolist() == [*range(30), *range(15)]


def test_index_samples_separates_same_shape_in_other_color(tmp_path):
    samples = [Sample(write_image(tmp_path / f"{name}.png", color)) for name, color in COLORS.items()]
    assert index_samples(samples).groups.tolist() == [0, 1, 2]


def test_index_samples_separates_subjects_on_fixed_background_but_groups_their_copies():
    frames = [make_fixed_camera_frame(seed) for seed in range(30)]
    copies = [frame.resize((240, 180)) for frame in frames[:6]]
    assert group_images(frames + copies, np.arange(36) % 3) == [*range(30), *range(6)]


def test_index_samples_separates_subjects_too_small_to_see():
    frames = [make_fixed_camera_frame(seed, subject_size=3) for seed in range(12)]
    assert group_images(frames, np.arange(12) % 2) == list(range(12))


def test_index_samples_groups_handheld_frames_without_capture_times():
    shifts = [(0, 0), (9, 2), (3, 9)]
    frames = [make_scene(seed).crop((x, y, x + 307, y + 230)) for seed in range(10) for x, y in shifts]
    assert group_images(frames, np.arange(30) // 15) == (np.arange(30) // 3).tolist()


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([0, 1, 21, 600, 601, 1200], [0, 0, 0, 1, 1, 2]),
        ([0, 20, 40, 60, 80, 81], [0, 1, 2, 3, 4, 4]),
        ([0, 1, 2], [0, 0, 0]),
        ([5] * 12, list(range(12))),
    ],
    ids=["bursts", "continuous session", "one short burst", "stopped clock"],
)
def test_index_samples_groups_by_capture_time(seconds, expected):
    def make_sample(seed, second, label):
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0x9003] = f"2026:05:01 10:{second // 60:02}:{second % 60:02}"
        return Sample(encode_jpeg(make_scene(seed), exif=exif), label, columns={"date": "2026-05-01"})

    samples = [make_sample(seed, second, "wren") for seed, second in enumerate(seconds)] + [make_sample(99, 0, "tit")]
    assert index_samples(samples).groups.tolist() == [*expected, max(expected) + 1]


def test_index_samples_groups_by_column_image_and_content(tmp_path):
    for seed, name in enumerate("abcde"):
        make_scene(seed).save(tmp_path / f"{name}.png")
    shutil.copy(tmp_path / "b.png", tmp_path / "copy.png")
    rows = [("a", "pond", None), ("b", "pond", None), ("copy", "wood", None), ("c", "", (0, 0, 99, 99))]
    rows += [("c", "", (99, 99, 200, 200)), ("d", "", None), ("e", "", None)]
    samples = [Sample(tmp_path / f"{name}.png", box=box, columns={"Site": site}) for name, site, box in rows]
    assert index_samples(samples, "site").groups.tolist() == [0, 0, 0, 1, 1, 2, 3]


def test_index_samples_lists_and_skips_unreadable_images(tmp_path, caplog):
    paths = [tmp_path / "missing.png", write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", seed=1)]
    samples = [Sample(path, columns={"site": site}) for path, site in zip(paths, "xyy", strict=True)]
    with pytest.raises(PhotoError, match=r"missing\.png"):
        index_samples(samples)
    indexed = index_samples(samples, "site", skip_unreadable=True)
    assert ([sample.path for sample in indexed.samples], indexed.groups.tolist()) == (paths[1:], [0, 0])
    assert "missing.png" in caplog.text
    with pytest.raises(PhotoError, match=r"missing\.png"):
        index_samples(samples[:1], skip_unreadable=True)


@pytest.mark.parametrize("class_spread", [0.3, 5], ids=["similar classes", "distinct classes"])
@pytest.mark.parametrize("background", [0, 30], ids=["varied scenes", "one background"])
def test_merge_similar_groups_finds_planted_bursts_only(class_spread, background):
    generator = np.random.default_rng(0)
    subjects = generator.permutation(np.repeat(np.arange(60), generator.integers(1, 6, 60)))
    labels = subjects % 4
    embeddings = background + class_spread * generator.normal(size=(4, 128))[labels]
    embeddings += generator.normal(size=(60, 128))[subjects] + 0.4 * generator.normal(size=(len(subjects), 128))
    groups = merge_similar_groups(np.arange(len(subjects)), embeddings, labels)
    assert ((groups[:, None] == groups) == (subjects[:, None] == subjects)).all()


def test_merge_similar_groups_keeps_existing_groups_and_handles_windows(monkeypatch):
    monkeypatch.setattr(bursts, "WINDOW_SIZE", 13)
    monkeypatch.setattr(bursts, "MAX_REFERENCE_IMAGES", 10)
    embeddings = np.random.default_rng(0).normal(size=(24, 64)).repeat(2, axis=0)
    groups = np.r_[47, np.arange(1, 48)]
    assert merge_similar_groups(groups, embeddings, np.arange(48) // 24).tolist() == [*np.arange(46) // 2, 0, 0]


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_merge_similar_groups_ignores_constant_embeddings(value):
    assert merge_similar_groups(np.arange(9), np.full((9, 8), value), np.arange(9) // 4).tolist() == list(range(9))


def test_match_training_images_finds_copies_but_not_other_frames():
    images = [make_scene(seed) for seed in range(10)] + [make_fixed_camera_frame(seed) for seed in range(10)]
    training = index_samples([Sample(encode_jpeg(image)) for image in images])
    copies = [
        encode_jpeg(images[0]),
        encode_jpeg(images[1].resize((200, 150)), 60),
        encode_jpeg(images[12], comment="x"),
    ]
    others = [encode_jpeg(make_scene(50)), *(encode_jpeg(make_fixed_camera_frame(seed)) for seed in range(50, 55))]
    test = index_samples(list(map(Sample, copies + others)))
    actual = match_training_images(test.digests, test.signatures, training.digests, training.signatures)
    assert actual.tolist() == [True] * 3 + [False] * 6
    assert match_training_images(test.digests, test.signatures, training.digests, None).tolist() == [True] + [False] * 8


@pytest.mark.parametrize("seed", range(3))
def test_assign_folds_keeps_groups_whole_and_classes_balanced(seed):
    labels, groups = np.repeat(np.arange(4), 30), np.arange(120) // 3
    folds = assign_folds(labels, groups, 5, seed)
    assert (folds.reshape(-1, 3) == folds[::3, None]).all()
    assert set(Counter(zip(labels, folds, strict=True)).values()) == {6}


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_find_components_matches_scipy(pairs):
    edges = np.array(pairs, np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(pairs)), tuple(edges)), shape=(20, 20))
    assert find_components(20, edges).tolist() == connected_components(graph, directed=False)[1].tolist()
