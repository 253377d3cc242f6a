"""The int8 backend, its graph cache, and using a model from other threads and processes."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COLORS, TINY, draw_color_blends, draw_disc, needs_onnx_runtime

import partnet
from partnet import loading
from partnet.inference import onnx_session
from partnet.torch_backend import fallback
from partnet.torch_backend.backend import TorchBackend

FORMATS = Path(__file__).parents[1] / "serialization" / "formats"


def predict_probabilities(model, images):
    return np.stack([prediction.class_probabilities for prediction in model.predict_many(images)])


@pytest.fixture(params=["float32", pytest.param("int8", marks=needs_onnx_runtime)])
def cpu_model(request, model):
    return partnet.load(model.path, device="cpu", precision=request.param)


@needs_onnx_runtime
def test_int8_approximates_float32(either_model):
    images = draw_color_blends(16)
    actual = predict_probabilities(partnet.load(either_model.path, precision="int8"), images)
    assert np.abs(actual - predict_probabilities(either_model, images)).mean() < 0.03


@needs_onnx_runtime
def test_int8_attributes_the_evidence_to_the_best_allowed_class(paper_model):
    model, image = partnet.load(paper_model.path, precision="int8"), draw_disc(COLORS["red"], 0)
    classes = list(paper_model.predict(image).probabilities)[1:]
    actual, expected = (one.predict(image, classes=classes) for one in (model, paper_model))
    assert actual.margin == pytest.approx(expected.margin, abs=0.05) and actual.margin != model.predict(image).margin


@needs_onnx_runtime
def test_a_model_trained_in_int8_is_accurate_in_both_precisions(discs, caplog):
    model = partnet.train(discs, settings=TINY | {"precision": "int8"})
    assert (model.precision, model.evaluate(discs).top1, model.to_float32().evaluate(discs).top1) == ("int8", 100, 100)
    assert "ONNX cannot express" not in caplog.text


@needs_onnx_runtime
@pytest.mark.parametrize("max_graph_bytes", [0, 10**9], ids=["in torch", "in the graph"])
def test_the_fallback_recomputes_exactly_the_low_margin_images_in_float32(empty_cache, monkeypatch, max_graph_bytes):
    monkeypatch.setattr(loading, "MAX_FALLBACK_GRAPH_BYTES", max_graph_bytes)
    images, reference = draw_color_blends(16), partnet.load(FORMATS / "2-solved", device="cpu", precision="float32")
    expected = predict_probabilities(reference, images)
    second, first = np.sort(expected)[:, -2:].T
    margins = np.sort(1 - second / first)
    index = np.diff(margins).argmax()  # A threshold that rounding cannot cross.
    threshold = margins[index : index + 2].mean()
    monkeypatch.setitem(fallback.FALLBACK_MARGINS, "vit", float(threshold))
    actual = partnet.load(FORMATS / "2-solved", precision="int8").embed(images)
    is_float32 = np.abs(actual - reference.embed(images)).max(axis=1) < 2e-4
    assert is_float32.tolist() == (1 - second / first < threshold).tolist()


@needs_onnx_runtime
@pytest.mark.parametrize("name", ["1-solved", "2-solved", "2-descended", "2-frozen-cnn"])
def test_released_models_run_in_int8(name):
    images = [draw_disc(color, 0) for color in COLORS.values()]
    int8_model, reference = (partnet.load(FORMATS / name, precision=precision) for precision in ("int8", "float32"))
    assert int8_model.precision == "int8"
    np.testing.assert_allclose(*(predict_probabilities(one, images) for one in (int8_model, reference)), atol=0.1)


def test_evaluate_scores_no_member_that_ran_for_only_some_images(paper_model, discs, monkeypatch):
    run = TorchBackend.run

    def run_with_early_exit(*arguments):
        output = run(*arguments)
        output.member_probabilities[1:, -1] = 0
        return output

    monkeypatch.setattr(TorchBackend, "run", run_with_early_exit)
    assert list(paper_model.evaluate(discs).members) == ["partnet", "image", "part model 1"]


@needs_onnx_runtime
def test_a_cached_graph_loads_without_torch(model, discs):
    image = discs / "test/red/00.png"
    expected = partnet.load(model.path, device="cpu").predict(image).confidence
    script = "import sys, partnet; print(partnet.load(sys.argv[1], device='cpu').predict(sys.argv[2]).confidence)"
    script += "; assert 'torch' not in sys.modules"
    assert float(subprocess.check_output([sys.executable, "-c", script, model.path, image])) == expected


@needs_onnx_runtime
def test_load_survives_a_corrupt_or_unwritable_graph_cache(model, empty_cache, monkeypatch, tmp_path):
    def predict():
        return partnet.load(model.path, device="cpu").predict(draw_disc(COLORS["red"], 0)).as_json()

    directory = empty_cache()
    expected, (path,) = predict(), directory.rglob("*.onnx")
    content = path.read_bytes()
    path.write_bytes(content[:-9] + bytes(9))
    assert predict() == expected and path.read_bytes() == content
    (tmp_path / "file").touch()
    monkeypatch.setenv("PARTNET_CACHE", str(tmp_path / "file"))
    assert predict() == expected


@needs_onnx_runtime
def test_a_cached_graph_does_not_hide_corrupt_weights(model, tmp_path):
    directory = shutil.copytree(model.path, tmp_path / "model")
    partnet.load(directory, device="cpu")
    (directory / "weights.safetensors").write_bytes(b"")
    with pytest.raises(partnet.PartnetError, match="corrupt"):
        partnet.load(directory, device="cpu")


def test_without_onnx_runtime_a_cpu_predicts_in_float32(model, monkeypatch):
    monkeypatch.setattr(onnx_session, "find_spec", lambda _: None)
    assert partnet.load(model.path, device="cpu").precision == "float32"
    with pytest.raises(partnet.PartnetError, match="ONNX Runtime is not installed"):
        partnet.load(model.path, precision="int8")


def test_load_refuses_an_unknown_precision(model):
    with pytest.raises(partnet.PartnetError, match="precision is 'fp16'"):
        partnet.load(model.path, precision="fp16")


def test_load_leaves_the_random_number_generator_unchanged(model):
    state = torch.get_rng_state()
    partnet.load(model.path, precision="float32")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_pickled_model_gives_the_same_prediction(cpu_model):
    image = draw_disc(COLORS["red"], 0)
    expected = cpu_model.predict(image).as_json()
    assert pickle.loads(pickle.dumps(cpu_model)).predict(image).as_json() == expected


def test_six_threads_get_the_predictions_of_one(cpu_model, monkeypatch):
    monkeypatch.setattr(type(cpu_model.backend), "worker_count", 2)
    images, thread_count = draw_color_blends(8) * 4, torch.get_num_threads()
    expected = predict_probabilities(cpu_model, images)
    with ThreadPoolExecutor(6) as pool:
        for actual in pool.map(lambda _: predict_probabilities(cpu_model, images), range(6)):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == thread_count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_predicts_or_reports_why_not(cpu_model):
    context, image = multiprocessing.get_context("fork"), draw_disc(COLORS["red"], 0)
    expected, (receiver, sender) = cpu_model.predict(image).label, context.Pipe()

    def predict_in_child():
        for thread_count in (2, 1):
            torch.set_num_threads(thread_count)
            try:
                sender.send(next(cpu_model.predict_many([image])).label)
            except partnet.PartnetError as error:
                sender.send("spawn" in str(error))

    (process := context.Process(target=predict_in_child)).start()
    results = [receiver.poll(30) and receiver.recv() for _ in range(2)]
    process.kill()
    assert results == [isinstance(cpu_model.backend, TorchBackend) or expected, expected]
