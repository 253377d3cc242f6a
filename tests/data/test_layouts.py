import json
import os
import sys
import unicodedata

import numpy as np
import pytest
from helpers import write_image
from scipy.io import savemat

from partnet import PartnetError, Reading
from partnet.data.sources import read_dataset


def write_files(root, images=(), texts=None):
    for name in images:
        write_image(root / name, seed=list(os.fsencode(name)), format="PNG")
    for name, text in (texts or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read_layout(root, *images, texts=None, **reading):
    write_files(root, images, texts)
    return read_dataset(root, Reading(**reading))


def list_names(samples):
    return sorted((sample.label, sample.path.name) for sample in samples)


def summarize(dataset):
    return sorted(f"{sample.path.stem} {sample.label} {sample.split}" for sample in dataset.samples)


def test_images_are_found_by_content_and_in_subdirectories(tmp_path):
    dataset = read_layout(tmp_path, "wren/A.JPG", "wren/2019/june/b.jpeg", "鷦鷯/снимок.png", "tit/bare", "tit/c.dat")
    expected = [("tit", "bare"), ("tit", "c.dat"), ("wren", "A.JPG"), ("wren", "b.jpeg"), ("鷦鷯", "снимок.png")]
    assert list_names(dataset.samples) == expected


def test_system_and_sidecar_files_are_skipped(tmp_path):
    (tmp_path / "empty").mkdir()
    files = ["a/._1.jpg", "a/Thumbs.db", "a/1.xmp", "a/1.THM", "a/1.NEF", "x.jpg", "a/@eaDir/1.jpg/thumb.jpg"]
    directories = [".trash", "__MACOSX", "#recycle", "lost+found", "$RECYCLE.BIN", "FOUND.000", "@Recycle", "RECYCLER"]
    files += [f"{name}/1.jpg" for name in directories]
    dataset = read_layout(tmp_path, "a/1.jpg", "b/2.jpg", *files, texts={"notes/README": "hello"})
    assert list_names(dataset.samples) == [("a", "1.jpg"), ("b", "2.jpg")]
    assert "1 .nef" in dataset.warnings[0]


def test_linked_directories_are_read_once(tmp_path):
    root = tmp_path / "data"
    write_files(tmp_path, ["elsewhere/1.png", "data/b/2.png", "data/c/3.png"])
    links = {"a": "elsewhere", "b/up": "data", "b/parent": ".", "b/other": "data/c", "c/other": "data/b"}
    for link, target in links.items():
        (root / link).symlink_to(tmp_path / target)
    assert list_names(read_layout(root).samples) == [("a", "1.png"), ("b", "2.png"), ("c", "3.png")]


@pytest.mark.parametrize(
    "splits", [("train", "val", "test"), ("training", "valid", "Test"), ("Train_set", "validation2017", "seg_test")]
)
def test_validation_split_is_trained_on_if_there_is_a_test_split(tmp_path, splits):
    dataset = read_layout(tmp_path, *(f"{split}/a/{index}.png" for index, split in enumerate(splits)), "plots/a/x.png")
    assert list_names(dataset.get_training_samples()) == [("a", "0.png"), ("a", "1.png")]
    assert list_names(dataset.get_test_samples()) == [("a", "2.png")]


@pytest.mark.parametrize(
    "unlabelled", [None, "test/2.png", "test/test/2.png", "test/unknown/2.png", "test/images/2.png"]
)
def test_validation_split_is_held_out_without_a_labelled_test_split(tmp_path, unlabelled):
    dataset = read_layout(tmp_path, "train/a/0.png", "val/a/1.png", *filter(None, [unlabelled]))
    assert list_names(dataset.get_training_samples()) == [("a", "0.png")]
    assert list_names(dataset.get_test_samples()) == [("a", "1.png")]
    assert any("Skipped images" in warning for warning in dataset.warnings) == bool(unlabelled)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train/0.png bus/1.png", ["0 train train", "1 bus train"]),
        ("valid/0.png invalid/1.png", ["0 valid train", "1 invalid train"]),
        ("train/test/0.png train/b/1.png test/test/2.png", ["0 test train", "1 b train", "2 test test"]),
        ("birds/a/0.png birds/b/1.png", ["0 a train", "1 b train"]),
        ("training_set/training_set/a/0.png test_set/test_set/a/1.png", ["0 a train", "1 a test"]),
        ("train/images/a/0.png test/images/a/1.png", ["0 a train", "1 a test"]),
        ("a/train/0.png a/test/1.png b/train/2.png", ["0 a train", "1 a test", "2 b train"]),
        ("a/site/0.png b/site/0.png", ["0 a train", "0 b train"]),
        (f"train/é/0.png {unicodedata.normalize('NFD', 'test/é/1.png')}", ["0 é train", "1 é test"]),
    ],
)
def test_directory_names_give_labels_and_splits(tmp_path, files, expected):
    assert summarize(read_layout(tmp_path, *files.split())) == expected


def test_merged_subdirectories_are_reported(tmp_path):
    dataset = read_layout(tmp_path, "diseased/rust/0.png", "diseased/spot/1.png", "normal/healthy/2.png")
    assert "'diseased' merges 2 subdirectories (rust, spot)" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("0.png", "a directory of its own"),
        ("a/0.png b/1.png test/2.png", "'test' is ambiguous: it may be a split or a class"),
        ("train/0.png valid/1.png test/2.png", "splits .* have no class directories"),
        ("images/train/0.png images/val/1.png", "splits .* have no class directories"),
        ("train/images/0.png valid/images/1.png", "no images in class directories"),
        ("set/train/a/0.png set/test/a/1.png examples/2.png", "one level deeper"),
        ("a/0.png b/1.png copy/a/0.png copy/b/1.png", "one level deeper"),
    ],
)
def test_ambiguous_layout_is_refused(tmp_path, files, message):
    with pytest.raises(PartnetError, match=message):
        read_layout(tmp_path, *files.split())


def test_duplicated_archive_is_refused(tmp_path):
    for parent in ("Plants", "download/Plants"):
        for seed, name in enumerate(["a/0.png", "b/1.png"]):
            write_image(tmp_path / parent / name, seed=seed)
    with pytest.raises(PartnetError, match="one level deeper"):
        read_layout(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems require Unicode names")
def test_class_directory_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(PartnetError, match=r"rouill\\xe9: .* not UTF-8"):
        read_layout(tmp_path, "sain/0.png", os.fsdecode(b"rouill\xe9/1.png"))


def make_coco_file(file_name, class_name):
    return json.dumps(
        {
            "images": [{"id": 0, "file_name": file_name}],
            "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 30.5, 40]}],
            "categories": [{"id": 0, "name": "animals"}, {"id": 1, "name": class_name}],
        }
    )


@pytest.mark.parametrize(
    ("files", "texts", "expected"),
    [
        pytest.param(
            "train/0.png train/2.png valid/1.png",
            {
                "train/_classes.csv": "filename, a, b, Unlabeled\n0.png, 1, 0, 0\n2.png, 0, 0, 1\n",
                "valid/_classes.csv": "filename, a, b\n1.png, 0, 1\n",
                "README.roboflow.txt": "This dataset was exported",
            },
            ["0 a train", "1 b validation"],
            id="Roboflow classes",
        ),
        pytest.param(
            "train/0.png test/1.png",
            {
                f"{split}/_annotations.coco.json": make_coco_file(f"{i}.png", "a")
                for i, split in enumerate(["train", "test"])
            },
            ["0 a train", "1 a test"],
            id="Roboflow COCO",
        ),
        pytest.param(
            "train/0.png train/1.png test/2.png",
            {"labels.csv": "id,breed\n0,a\n1,b\n", "sample_submission.csv": "id,breed\n2,a\n"},
            ["0 a train", "1 b train"],
            id="Kaggle ids",
        ),
        pytest.param(
            "train_images/0.png train_images/1.png test_images/0.png",
            {"train.csv": "image_id,label\n0.png,3\n1.png,4\n", "test.csv": "image_id\n0.png\n"},
            ["0 3 train", "1 4 train"],
            id="Kaggle repeated names",
        ),
        pytest.param(
            "images_part_1/0.png images_part_2/1.png",
            {"metadata.csv": "image,MEL,NV\n0,1.0,0.0\n1,0.0,1.0\n"},
            ["0 MEL train", "1 NV train"],
            id="one-hot in parts",
        ),
        pytest.param(
            "archive/train/0.png archive/test/1.png",
            {
                f"archive/{split}/metadata.csv": f"file_name,label\n{i}.png,a\n"
                for i, split in enumerate(["train", "test"])
            },
            ["0 a train", "1 a test"],
            id="Hugging Face",
        ),
        pytest.param(
            "a/0.png b/1.png",
            {
                "index.csv": "path,class\na/0.png,0\nb/1.png,1\n",
                "names.csv": "path,species\na/0.png,A\nb/1.png,B\n",
                "sites.csv": "path,site\na/0.png,pond\n",
                "predictions.csv": "path,label,runner_up\na/0.png,b,a\n",
                "corrections.csv": "path,label,review_status\na/0.png,b,reviewed\n",
            },
            ["0 a train", "1 b train"],
            id="class directories with other tables",
        ),
    ],
)
def test_tables_beside_images_give_labels(tmp_path, files, texts, expected):
    assert summarize(read_layout(tmp_path, *files.split(), texts=texts)) == expected


@pytest.mark.parametrize(
    ("directories", "column", "message"),
    [(("Station1", "Station2"), "Species", "labels are ambiguous"), (("images_1", "images_2"), "dx", "--label-column")],
)
def test_unclear_table_beside_images_needs_label_column(tmp_path, directories, column, message):
    files = [f"{directory}/{index}.png" for index, directory in enumerate(directories)]
    write_files(tmp_path, files, {"data.csv": f"File,{column}\n{files[0]},a\n{files[1]},b\n"})
    with pytest.raises(PartnetError, match=message):
        read_layout(tmp_path)
    assert summarize(read_layout(tmp_path, label_column=column)) == ["0 a train", "1 b train"]


def test_table_of_other_images_is_ignored(tmp_path):
    write_files(tmp_path, ["images/2.png"])
    dataset = read_layout(tmp_path / "data", "a/0.png", "b/1.png", texts={"m.csv": "path,label\n../images/2.png,c\n"})
    assert summarize(dataset) == ["0 a train", "1 b train"]


def test_unusable_table_beside_flat_directories_is_reported(tmp_path):
    with pytest.raises(PartnetError, match=r"labels.csv: no header row .* --path-column"):
        read_layout(tmp_path, "batch1/0.png", "batch2/1.png", texts={"labels.csv": "Foto,Art\n0.png,a\n1.png,b\n"})
    assert summarize(read_layout(tmp_path, path_column="Foto", label_column="Art")) == ["0 a train", "1 b train"]


@pytest.mark.parametrize("name", ["", "datapackage.json", "observations.csv"])
def test_camtrap_dp_observations_label_media(tmp_path, name):
    times = ["10:00:00", "10:00:02", "10:00:04", "11:00:00", "12:00:00", "13:00:00"]
    media = [f"m{i},d1,2026-05-01T{time}Z,media/{i}.png,image/png\n" for i, time in enumerate(times)]
    observations = [
        "d1,,2026-05-01T11:00:00+01:00,2026-05-01T11:00:04+01:00,event,animal,Vulpes vulpes,,,,",
        "d1,m2,2026-05-01T10:00:04Z,2026-05-01T10:00:04Z,media,animal,Meles meles,0.1,0.2,0.4,0.4",
        "d1,,2026-05-01T11:00:00Z,2026-05-01T11:00:00Z,event,human,Homo sapiens,,,,",
        "d1,,2026-05-01T12:00:00Z,2026-05-01T12:00:00Z,event,animal,Anas crecca,,,,",
        "d1,,2026-05-01T12:00:00Z,2026-05-01T12:00:00Z,event,animal,Anas acuta,,,,",
    ]
    header = "deploymentID,mediaID,eventStart,eventEnd,observationLevel,observationType,scientificName"
    texts = {
        "datapackage.json": "{}",
        "media.csv": "".join(["mediaID,deploymentID,timestamp,filePath,fileMediatype\n", *media]),
        "observations.csv": "\n".join([f"{header},bboxX,bboxY,bboxWidth,bboxHeight", *observations]),
    }
    write_files(tmp_path, [f"media/{index}.png" for index in range(6)], texts)
    dataset = read_dataset(tmp_path / name, Reading())
    assert summarize(dataset) == ["0 Vulpes vulpes train", "1 Vulpes vulpes train", "2 Meles meles train"]
    assert [sample.box for sample in dataset.samples] == [None, None, pytest.approx((0.1, 0.2, 0.5, 0.6))]


def test_cub_is_read_with_annotations(tmp_path):
    lists = {
        "images.txt": "1 001.A/a.jpg\n2 002.B/b.jpg\n",
        "classes.txt": "1 001.A\n2 002.B\n",
        "image_class_labels.txt": "1 1\n2 2\n",
        "train_test_split.txt": "1 1\n2 0\n",
        "bounding_boxes.txt": "1 1.0 2.0 3.0 4.0\n2 10.0 20.0 30.0 40.0\n",
        "parts/part_locs.txt": "1 1 2.0 3.0 1\n1 2 2.0 3.0 1\n2 1 0.0 0.0 0\n2 2 15.0 25.0 1\n",
    }
    (sample,) = read_layout(tmp_path, texts=lists).get_test_samples()
    assert (sample.path, sample.label) == (tmp_path / "images/002.B/b.jpg", "002.B")
    assert sample.annotation.box == (10, 20, 40, 60)
    np.testing.assert_equal(sample.annotation.keypoints, [[np.nan, np.nan], [15, 25]])
    with pytest.raises(PartnetError, match="corrupt or do not match"):
        read_layout(tmp_path, texts={"classes.txt": "1 001.A\n"})


def test_flowers_trains_on_training_and_validation_lists(tmp_path):
    savemat(tmp_path / "imagelabels.mat", {"labels": np.array([[77, 3, 102]], np.uint8)})
    savemat(tmp_path / "setid.mat", {"trnid": [[3]], "valid": [[1]], "tstid": [[2]]})
    dataset = read_layout(tmp_path)
    assert list_names(dataset.get_training_samples()) == [("077", "image_00001.jpg"), ("102", "image_00003.jpg")]
    assert list_names(dataset.get_test_samples()) == [("003", "image_00002.jpg")]


def test_pets_takes_breed_from_file_name(tmp_path):
    lists = {"annotations/trainval.txt": "#a\ngreat_dane_10 2 2 1\n", "annotations/test.txt": "Manx_7 1 1 1"}
    dataset = read_layout(tmp_path, texts=lists)
    assert list_names(dataset.get_training_samples()) == [("great_dane", "great_dane_10.jpg")]
    assert dataset.get_test_samples()[0].path == tmp_path / "images" / "Manx_7.jpg"
