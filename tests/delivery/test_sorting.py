from urllib.parse import unquote

import pytest
from helpers import write_image
from prediction_helpers import list_files, make_prediction

from partnet.data.samples import Sample
from partnet.delivery.sorting import sort_images


@pytest.mark.parametrize("link", [False, True])
def test_sort_separates_classes_and_doubtful_images(tmp_path, link):
    paths = [write_image(tmp_path / f"{name}.png", seed=seed) for seed, name in enumerate("abcd")]
    predictions = [
        make_prediction(paths[0]),
        make_prediction(paths[1], needs_review=True),
        make_prediction(paths[2], unfamiliar=True),
        *(make_prediction(Sample(paths[3], box=(0, 0, 9, 9)), label) for label in ("fox", "fox", "hare")),
    ]
    assert [sort_images(predictions, tmp_path / "out", link=link) for _ in range(2)] == [5, 0]
    expected = ["_needs_review/_unfamiliar/c.png", "_needs_review/fox/b.png", "fox/a.png", "fox/d.png", "hare/d.png"]
    assert list_files(tmp_path / "out") == expected
    assert (tmp_path / "out/fox/a.png").is_symlink() == link
    assert (tmp_path / "out/fox/a.png").read_bytes() == paths[0].read_bytes()


def test_sort_never_replaces_a_file_with_the_same_name(tmp_path):
    paths = [write_image(tmp_path / name / "IMG_1.png", seed=seed) for seed, name in enumerate(["a", "b", "x/b"])]
    for path in paths:
        sort_images([make_prediction(path)], tmp_path / "out")
    actual = [(tmp_path / "out/fox" / name).read_bytes() for name in ("IMG_1.png", "b_IMG_1.png", "b_IMG_1-2.png")]
    assert actual == [path.read_bytes() for path in paths]


def test_sort_respects_an_image_that_the_user_moved(tmp_path, caplog):
    predictions = [make_prediction(write_image(tmp_path / "a.png"))]
    sort_images(predictions, tmp_path / "out")
    (tmp_path / "out/fox").rename(tmp_path / "out/wolf")
    sort_images(predictions, tmp_path / "out")
    assert list_files(tmp_path / "out") == ["wolf/a.png"] and "under another class" in caplog.text


def test_sort_adds_a_doubtful_image_to_its_class_once_it_is_reviewed(tmp_path):
    path = write_image(tmp_path / "a.png")
    for label in ("", "wolf"):
        sample = Sample(path, columns={"label": label, "review_status": ""})
        sort_images([make_prediction(sample, needs_review=True)], tmp_path / "out")
    assert list_files(tmp_path / "out") == ["_needs_review/fox/a.png", "wolf/a.png"]


def test_sort_keeps_any_class_name_in_one_directory(tmp_path):
    labels = ["../up", "/root", "a/b", "a%2Fb", "..", 'q"<b>', "CON", "_needs_review", "ミソサザイ", "a\nb", "Wren"]
    path = write_image(tmp_path / "a.png")
    sort_images([make_prediction(path, label) for label in [*labels, "wren", "é" * 300, "é" * 301]], tmp_path / "out")
    directories = [name.removesuffix("/a.png") for name in list_files(tmp_path / "out")]
    assert len({name.casefold() for name in directories}) == len(labels) + 3
    assert set(labels) < set(map(unquote, directories))
    assert not set("".join(directories)) & set('/"<>\n') and not {"CON", "_needs_review"} & set(directories)
