import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import COLORS, TINY_PAPER, draw_color_blends, draw_disc, needs_onnx_runtime

import partnet
from partnet.export import verification
from partnet.inference.onnx_session import import_onnx_runtime

pytestmark = needs_onnx_runtime

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "timm", "torchvision", "onnx", "scipy"]))
import partnet
from partnet.cli.app import main
path, directory = sys.argv[1:]
model = partnet.load(path)
assert partnet.Explainer(model).explain(model.predict(f"{directory}/test/red/00.png"))
for arguments in (["info"], ["evaluate", directory], ["predict", f"{directory}/test/red"]):
    sys.argv = ["partnet", arguments[0], path, *arguments[1:]]
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, exit.code
"""


@pytest.fixture(scope="module", params=["model", "paper_model"])
def float32_export(request, tmp_path_factory):
    model, path = request.getfixturevalue(request.param), tmp_path_factory.mktemp("export") / "model.onnx"
    partnet.export_onnx(model, path)
    return model, path


@pytest.fixture(scope="module")
def int8_export(model, tmp_path_factory):
    int8_model, path = partnet.load(model.path, precision="int8"), tmp_path_factory.mktemp("export") / "model.onnx"
    partnet.export_onnx(int8_model, path)
    return int8_model, path


def test_three_outputs_match_the_model_at_any_image_size(float32_export):
    model, path = float32_export
    session = import_onnx_runtime().InferenceSession(path)
    properties = session.get_modelmeta().custom_metadata_map
    assert (json.loads(properties["categories"]), properties["model"]) == (model.categories, model.id)
    assert [value.name for value in session.get_inputs()] == ["photo"]
    assert [value.name for value in session.get_outputs()] == ["probabilities", "boxes", "unfamiliar"]
    for size in ((96, 72), (30, 50), (400, 170)):
        pixels = np.asarray(draw_disc(COLORS["green"], 3, size))
        (probabilities, boxes, unfamiliar), expected = session.run(None, {"photo": pixels}), model.predict(pixels)
        assert probabilities == pytest.approx(expected.class_probabilities, abs=0.01)
        assert boxes == pytest.approx(np.array([part.box for part in expected.parts]), abs=1.5)
        assert unfamiliar == bool(expected.unfamiliar)


def test_a_loaded_float32_file_gives_the_whole_prediction(float32_export):
    (model, path), images = float32_export, draw_color_blends(12)
    loaded = partnet.load(path)
    assert (loaded.id, loaded.precision, loaded.history) == (model.id, "float32", model.history)
    for actual, expected in zip(loaded.predict_many(images), model.predict_many(images), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-3)
        assert actual.other_shares == pytest.approx(expected.other_shares, abs=1e-3)
        assert [part.box for part in actual.parts] == [part.box for part in expected.parts]
        assert [part.share for part in actual.parts] == pytest.approx([part.share for part in expected.parts], abs=1e-3)
    actual, expected = (source.predict(images[0], classes=["green", "red"]) for source in (loaded, model))
    np.testing.assert_allclose(actual.heatmap, expected.heatmap, atol=0.01 * np.abs(expected.heatmap).max())
    np.testing.assert_allclose(loaded.embed(images), model.embed(images), atol=1e-2)


def test_a_loaded_int8_file_gives_exactly_the_predictions_of_its_directory(int8_export):
    (model, path), images = int8_export, draw_color_blends(12)
    actual, expected = (
        [one.as_json() for one in source.predict_many(images)] for source in (partnet.load(path), model)
    )
    assert actual == expected
    actual, expected = (source.predict(images[0], classes=["green", "red"]) for source in (partnet.load(path), model))
    assert actual.as_json() == expected.as_json()


def test_commands_take_an_exported_file_without_torch(int8_export, discs):
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, int8_export[1], discs], text=True)
    assert int8_export[0].id in output and output.count("red") >= 4


def test_the_script_in_the_manual_runs_without_warnings(int8_export, discs):
    script = re.search(r"```python\n(import json.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)[1]
    command = [sys.executable, "-c", script, int8_export[1], discs / "test/green/00.png"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout.split()[0], result.stderr) == ("green", "")


def test_the_file_is_self_contained_and_holds_no_paths(int8_export, discs):
    path = int8_export[1]
    assert list(path.parent.iterdir()) == [path]
    assert not any(text.encode() in path.read_bytes() for text in (str(discs), str(ROOT)))


def test_export_expands_the_home_directory_and_prints_the_agreement(model, discs, tmp_path, monkeypatch, cli):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    result = cli("export", model.path, "-o", "~/m.onnx", "--float32", "--check-images", discs / "test/red")
    assert "same label for 4 of 4 images" in result.out and (tmp_path / "m.onnx").is_file()


def test_export_refuses_to_replace_another_file(model, tmp_path):
    (path := tmp_path / "other.onnx").write_bytes(b"another network")
    with pytest.raises(partnet.PartnetError, match="--overwrite"):
        partnet.export_onnx(model, path)
    assert path.read_bytes() == b"another network"


def test_verification_detects_the_file_of_another_model(int8_export, paper_model, discs):
    content = int8_export[1].read_bytes()
    with pytest.raises(partnet.PartnetError, match="differs from the model"):
        verification.check_float32_export(paper_model, content)
    expected_count = sum(one.label == one.sample.path.parent.name for one in paper_model.predict_many(discs / "train"))
    agreement = verification.measure_label_agreement(paper_model, content, [discs / "train"])
    assert (agreement.match_count, agreement.image_count) == (expected_count, 30)
    assert agreement.max_probability_difference > 0.1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[: len(content) // 2], "not a complete ONNX file"),
        (
            lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
            "not the file that was exported",
        ),
        (lambda content: content.replace(b"\n\7partnet\22", b"\n\7unknown\22"), "0.3.0 or earlier"),
        (lambda content: b"", "no partnet metadata"),
    ],
)
def test_load_reports_a_corrupt_or_foreign_file(int8_export, tmp_path, corrupt, message):
    (tmp_path / "m.onnx").write_bytes(corrupt(int8_export[1].read_bytes()))
    with pytest.raises(partnet.PartnetError, match=message):
        partnet.load(tmp_path / "m.onnx")


def test_an_exported_file_refuses_what_needs_its_directory(int8_export, tmp_path):
    path = int8_export[1]
    loaded = partnet.load(path)
    for operation in (
        loaded.to_module,
        lambda: loaded.save(tmp_path / "copy"),
        lambda: partnet.export_onnx(loaded, tmp_path / "copy.onnx"),
        lambda: partnet.load(path, precision="float32"),
        lambda: partnet.load(path, device="cuda"),
    ):
        with pytest.raises(partnet.PartnetError, match="directory"):
            operation()


def test_a_selective_search_model_predicts_in_int8_but_is_not_exported(discs, tmp_path):
    settings = TINY_PAPER | {
        "network.proposer": "selective-search",
        "network.members": ["partnet"],
        "precision": "int8",
    }
    settings = {key: value for key, value in settings.items() if not key.startswith("parts.")}
    model, image = partnet.train(discs, recipe="paper-resnet34", settings=settings), discs / "test/blue/00.png"
    expected = model.to_float32().predict(image).probabilities
    assert model.precision == "int8" and model.predict(image).probabilities == pytest.approx(expected, abs=0.05)
    with pytest.raises(partnet.PartnetError, match="selective-search"):
        partnet.export_onnx(model, tmp_path / "model.onnx")


def test_the_light_installation_is_the_full_one_without_torch():
    full, light = (tomllib.loads((path / "pyproject.toml").read_text())["project"] for path in (ROOT, ROOT / "runtime"))
    expected = [*full["dependencies"], *full["optional-dependencies"]["serve"]]
    expected = [line for line in expected if not re.match(r"torch|timm|onnx\b|huggingface|scipy", line)]
    assert sorted(light["dependencies"]) == sorted(line.partition("; python")[0] for line in expected)
    assert all(light[key] == full[key] for key in ("name", "version", "requires-python", "scripts"))
