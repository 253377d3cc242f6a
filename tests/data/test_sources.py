import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import write_image
from PIL import Image

from partnet import PartnetError, Reading
from partnet.data.groups import index_samples
from partnet.data.sources import read_dataset, read_inputs


@pytest.fixture
def birds(tmp_path):
    for seed, name in enumerate(["train/wren/0.png", "train/robin/1.png", "test/wren/2.png", "../inbox/3.png"]):
        write_image(tmp_path / "birds" / name, seed=seed)
    return tmp_path / "birds"


def summarize(dataset):
    return sorted(f"{sample.path.stem} {sample.label} {sample.split}" for sample in dataset.samples)


def test_dataframe_is_read_as_manifest(birds, monkeypatch):
    monkeypatch.chdir(birds)
    columns = {"path": [birds / "train/wren/0.png", "test/wren/2.png"], "label": [3.0, 4.0], "is_valid": [False, True]}
    dataframe = pd.DataFrame(columns | {"x": [1, None], "y": [2, None], "w": [30, pd.NA], "h": [40, np.nan]}, [7, 7])
    dataset = read_dataset(dataframe, Reading())
    assert summarize(dataset) == ["0 3 train", "2 4 validation"]
    assert [sample.box for sample in dataset.samples] == [(1, 2, 31, 42), None]
    assert [sample.path.name for sample in read_inputs(dataframe, Reading())] == ["0.png", "2.png"]
    with pytest.raises(PartnetError, match="DataFrame, row 1: the label is blank"):
        read_dataset(dataframe.assign(label=pd.Categorical(["wren", None])), Reading())


def test_readers_do_not_import_pandas():
    script = "import sys, partnet.data.sources; assert 'pandas' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_pairs_in_memory_are_read_and_indexed(birds):
    def generate_pairs():
        buffer = np.zeros((72, 96, 3), np.uint8)
        for label, name in enumerate(["train/wren/0.png", "train/robin/1.png"]):
            buffer[:] = Image.open(birds / name)
            yield buffer, np.int64(label)
        with Image.open(birds / "test/wren/2.png") as image:
            yield image, "wren"
        yield (birds / "../inbox/3.png").read_bytes(), "robin"
        yield birds / "../inbox/3.png", "robin"

    indexed = index_samples(read_dataset(generate_pairs(), Reading()).samples)
    assert [sample.label for sample in indexed.samples] == ["0", "1", "wren", "robin", "robin"]
    assert indexed.groups.tolist() == [0, 1, 2, 3, 3]
    assert len(set(indexed.digests)) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no labelled images"),
        (7, "must be a path, a DataFrame or"),
        ([np.zeros((4, 4, 3), np.uint8)], "pairs, not ndarray"),
        ([("a.png", "x"), (3, "x")], "Pair 1: the image must be"),
        ([("a.png", None)], "Pair 0: the label must be"),
        ([("a.png", float("nan"))], "Pair 0: the label must be"),
        ([("a.png", " ")], "Pair 0: the label is blank"),
    ],
)
def test_invalid_data_in_memory_is_refused(data, message):
    with pytest.raises(PartnetError, match=message):
        read_dataset(data, Reading())


def test_later_source_corrects_label_and_keeps_split(birds, tmp_path):
    rows = [
        "path,label,review_status,proposed_label",
        "birds/test/wren/2.png,robin,reviewed,wren",
        "birds/train/wren/0.png,,unreviewed,robin",
        "birds/train/robin/1.png,robin,unreviewed,wren",
        "inbox/3.png,,reviewed,tit",
        "inbox/4.png,,skipped,tit",
    ]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    dataset = read_dataset([birds, tmp_path / "labels.csv"], Reading())
    assert summarize(dataset) == ["0 wren train", "1 robin train", "2 robin test", "3 tit train"]
    assert "skipped 2 rows" in dataset.warnings[0]
    assert dataset.warnings[-1] == "Later sources changed 1 earlier labels."
    assert "2 wren test" in summarize(read_dataset([tmp_path / "labels.csv", birds], Reading()))


def test_later_source_corrects_copy_of_file(birds, tmp_path):
    (tmp_path / "sorted/tit").mkdir(parents=True)
    shutil.copy(birds / "train/wren/0.png", tmp_path / "sorted/tit/copy.png")
    expected = ["0 tit train", "1 robin train", "2 wren test"]
    assert summarize(read_dataset([birds, tmp_path / "sorted"], Reading())) == expected


def test_later_source_corrects_one_box(birds):
    def make_dataframe(*rows):
        path = birds / "train/wren/0.png"
        return pd.DataFrame([(path, *row) for row in rows], columns=["path", "label", "x1", "y1", "x2", "y2"])

    earlier = make_dataframe(("wren", 0, 0, 1 / 3, 1), ("wren", 0.5, 0, 1, 1))
    dataset = read_dataset([earlier, make_dataframe(("tit", 0, 0, 0.3333, 1))], Reading())
    assert sorted((sample.box[0], sample.label) for sample in dataset.samples) == [(0, "tit"), (0.5, "wren")]


def test_review_file_without_labels_names_review(birds, tmp_path):
    (tmp_path / "labels.csv").write_text("path,label,review_status\ninbox/3.png,,unreviewed\n")
    with pytest.raises(PartnetError, match="partnet review"):
        read_dataset(tmp_path / "labels.csv", Reading())
