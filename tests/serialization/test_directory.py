import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
from helpers import COLORS, TINY, draw_disc
from torch import nn

import partnet
from partnet.data.sources import Reading, read_dataset
from partnet.inference.examples import Examples
from partnet.serialization.directory import read_model_directory
from partnet.torch_backend.checkpoint import serialize_weights

FORMATS = Path(__file__).parent / "formats"
OFFLINE_SCRIPT = """
import json, socket, sys
def refuse(*_): raise SystemExit("it used the network")
socket.socket.connect = socket.getaddrinfo = refuse
import partnet
print(json.dumps([partnet.load(path, precision="float32").predict(sys.argv[1]).as_json() for path in sys.argv[2:]]))
"""


def test_a_new_process_without_network_or_cache_gives_the_same_predictions(model, paper_model, discs, tmp_path):
    image = discs / "test/red/00.png"
    environment = os.environ | {"HF_HOME": str(tmp_path), "PARTNET_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", OFFLINE_SCRIPT, image, model.path, paper_model.path]
    expected = [model.predict(image).as_json(), paper_model.predict(image).as_json()]
    assert json.loads(subprocess.check_output(command, env=environment)) == expected


@pytest.mark.parametrize("record", sorted(FORMATS.glob("*.json")), ids=lambda path: path.stem)
def test_load_reproduces_released_predictions(record, tmp_path):
    expected, directory = json.loads(record.read_text()), record.with_suffix("")
    if not directory.exists():  # The proposal filter is a whole ResNet-34, whose periodic weights compress well.
        shutil.unpack_archive(record.with_suffix(".tar.xz"), tmp_path)
        directory = tmp_path / record.stem
    model = partnet.load(directory, precision="float32")
    prediction = model.predict(draw_disc(tuple(expected["colour"]), 0))
    assert model.id == expected["id"]
    assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-3)
    assert [list(part.box) for part in prediction.parts] == expected["boxes"]
    assert model.metadata.member_names == model.backend.ensemble.member_names


@pytest.mark.parametrize("name", ["1-examples", "2-examples"])
def test_saving_a_released_model_keeps_its_id_estimate_and_examples(name, tmp_path):
    original, image = partnet.load(FORMATS / name, precision="float32"), draw_disc(COLORS["red"], 0)
    original.save(tmp_path / "model")
    saved = partnet.load(tmp_path / "model", precision="float32")
    assert json.loads((saved.path / "partnet.json").read_text())["format"] == 3
    assert saved.id == json.loads((FORMATS / f"{name}.json").read_text())["id"]
    assert saved.held_out.top1 == json.loads((FORMATS / name / "partnet.json").read_text())["record"]["held_out_top1"]
    assert saved.predict(image).as_json() == original.predict(image).as_json()
    assert (saved.path / "examples.safetensors").read_bytes() == (FORMATS / name / "examples.safetensors").read_bytes()


def test_the_id_does_not_depend_on_the_keys_that_the_metadata_lists(model, tmp_path):
    path = shutil.copytree(model.path, tmp_path / "model") / "partnet.json"
    metadata = json.loads(path.read_text())
    del metadata["architecture"]["degenerate"]
    path.write_text(json.dumps(metadata))
    assert read_model_directory(path.parent).metadata.id == model.id


def test_serialize_weights_stores_a_shared_module_once():
    layer = nn.Linear(2, 2)
    assert sorted(safetensors.torch.load(serialize_weights(nn.Sequential(layer, layer)))) == ["0.bias", "0.weight"]


def test_the_directory_holds_no_paths_and_by_default_no_pixels(model, discs):
    assert not (model.path / "examples.safetensors").exists()
    assert not any(str(discs).encode() in path.read_bytes() for path in model.path.iterdir())


def test_examples_come_from_a_data_set_or_from_a_model_that_keeps_them(model, discs, tmp_path):
    partnet.train(discs, tmp_path / "model", settings=TINY, keep_examples=True)
    assert b".png" not in (tmp_path / "model/examples.safetensors").read_bytes()
    part = next(part for part in model.predict(draw_disc(COLORS["red"], 9)).parts if part.present)
    sources = (
        Examples(model),
        Examples(model, read_dataset(discs, Reading())),
        Examples(partnet.load(tmp_path / "model")),
    )
    missing, from_data, from_model = (examples.find_similar(part, "red", 3) for examples in sources)
    assert (len(missing), len(from_data), len(from_model)) == (0, 3, 3) and set(from_data) & set(from_model)


def test_save_writes_a_model_that_was_trained_without_an_output(discs, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    model, image = partnet.train(discs, settings=TINY), draw_disc(COLORS["red"], 0)
    model.save("~/model")
    loaded = partnet.load(tmp_path / "model", precision="float32")
    assert (loaded.id, loaded.predict(image).as_json()) == (model.id, model.predict(image).as_json())


def test_save_round_trips_the_history(paper_model, tmp_path):
    paper_model.save(tmp_path / "model")
    assert paper_model.history and partnet.load(tmp_path / "model", precision="float32").history == paper_model.history


def test_save_replaces_a_model_only_with_overwrite_and_other_files_never(model, paper_model, tmp_path):
    directory = shutil.copytree(model.path, tmp_path / "model")
    with pytest.raises(partnet.PartnetError, match="--overwrite"):
        paper_model.save(directory)
    paper_model.save(directory, overwrite=True)
    assert read_model_directory(directory).metadata.id == paper_model.id

    (directory / "notes.txt").write_text("mine")
    for target in (directory, directory / "notes.txt", tmp_path):
        with pytest.raises(partnet.PartnetError, match="another name"):
            model.save(target, overwrite=True)
    assert (directory / "notes.txt").read_text() == "mine"


def test_an_edited_model_card_loads_is_copied_and_is_never_overwritten(model, tmp_path):
    directory = tmp_path / "model"
    replace(model, stored=model.stored.add_files({"README.md": b"card"})).save(directory)
    (directory / "README.md").write_text("my notes")
    partnet.load(directory, precision="float32").save(tmp_path / "copy")
    for target in (directory, tmp_path / "copy"):
        with pytest.raises(partnet.PartnetError, match=r"README\.md"):
            model.save(target, overwrite=True)
        assert (target / "README.md").read_text() == "my notes"


def test_save_writes_the_target_of_a_symbolic_link(model, paper_model, tmp_path):
    (tmp_path / "link").symlink_to(shutil.copytree(model.path, tmp_path / "target"))
    paper_model.save(tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink() and read_model_directory(tmp_path / "target").metadata.id == paper_model.id


def test_save_removes_what_a_killed_save_left(model, tmp_path):
    script = (
        "import os, sys, pathlib; from partnet.serialization.directory import *; os.fsync = lambda _: os._exit(9); "
        "write_model_directory(pathlib.Path(sys.argv[2]), read_model_directory(pathlib.Path(sys.argv[1])), False)"
    )
    assert subprocess.run([sys.executable, "-c", script, model.path, tmp_path / "model"], check=False).returncode == 9
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    model.save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_a_full_disk_leaves_the_previous_model_and_no_temporary_files(model, paper_model, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    directory = shutil.copytree(model.path, tmp_path / "model")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(partnet.PartnetError, match="No space left"):
        paper_model.save(directory, overwrite=True)
    assert list(tmp_path.iterdir()) == [directory] and partnet.load(directory, precision="float32").id == model.id


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("weights.safetensors", lambda content: content[:-4] + b"\1\2\3\4", "corrupt .weights.safetensors is not"),
        ("training.safetensors", lambda content: content[:-1], "corrupt .training.safetensors is not"),
        ("partnet.json", lambda content: content[:50], "corrupt .partnet.json cannot be read"),
        ("partnet.json", lambda content: content.replace(b'"red"', b'"red", "new"', 1), "do not fit"),
        ("partnet.json", lambda content: content.replace(b'"format": 3', b'"format": 4'), "format 4.*Upgrade"),
    ],
)
def test_load_reports_a_corrupt_or_newer_model(model, tmp_path, name, corrupt, message):
    path = shutil.copytree(model.path, tmp_path / "model") / name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(partnet.PartnetError, match=message):
        partnet.load(path.parent)
