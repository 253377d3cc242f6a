import asyncio
import http.client
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from helpers import needs_onnx_runtime

import partnet
from partnet.inference.model import Model
from partnet.serve import app, uploads
from partnet.serve.batcher import Batcher

MULTIPART_HEADERS = {"content-type": "multipart/form-data; boundary=x"}
PART_HEADER = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.fixture
def upload(discs):
    return {"file": (discs / "test/red/00.png").read_bytes()}


def run_client(application, use_client):
    """Run the coroutine function `use_client(client)` against `application`, with no socket."""

    async def run():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(application), base_url="http://localhost") as client:
            return await use_client(client)

    with ThreadPoolExecutor(1) as thread:  # The browser tests may hold this thread's event loop.
        return thread.submit(asyncio.run, run()).result(120)


def create_app(model):
    return app.create_app(partnet.Explainer(model))


def test_concurrent_clients_get_their_own_predictions(server, markup_data):
    model, paths = markup_data.model, sorted(markup_data.root.glob("*/*/*.png"))[:32]
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client, ThreadPoolExecutor(32) as pool:
        assert client.get("/health").json() == {"status": "ready", "model": model.id, "categories": model.categories}
        records = list(pool.map(lambda path: client.post("/predict", files={"file": path.read_bytes()}).json(), paths))
    for record, expected in zip(records, model.predict_many(paths), strict=True):
        assert (record["label"], record["model"]) == (expected.label, model.id)
        assert [tuple(part["box"]) for part in record["parts"]] == [part.box for part in expected.parts]


@needs_onnx_runtime
def test_serve_command_explains_from_an_exported_file(markup_data, upload, start_process_without_torch, tmp_path):
    partnet.export_onnx(markup_data.model, tmp_path / "m.onnx")
    _, url = start_process_without_torch("serve", tmp_path / "m.onnx", "--port=0", "--examples", markup_data.manifest)
    record = httpx.post(f"{url}/predict?explain=true", files=upload, timeout=60, trust_env=False).json()
    assert (record["row"]["label"], record["model"]) == ("<b>x</b>", markup_data.model.id)
    assert "Most similar in &lt;b&gt;x" in record["html"] and "Heatmap of" in record["html"]


def test_bad_requests_get_specific_statuses(server, discs, upload):
    path = discs / "test/red/00.png"
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        response = client.post("/predict", files={"file": ("notes.txt", str(path).encode())})
        assert response.status_code == 415 and response.json()["detail"].startswith("notes.txt: ")
        assert client.post("/predict", data={"file": str(path)}).status_code == 422
        assert client.post("/predict", content=b"nonsense", headers=MULTIPART_HEADERS).status_code == 400
        assert client.get("/health", headers={"host": "elsewhere.example"}).status_code == 400
        assert client.get("/static/app.py").status_code == 404

        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", "/predict", headers={"Content-Length": str(10**9)})
        assert connection.getresponse().status == 413
        connection.close()
        assert client.post("/predict", files=upload).status_code == 200


def test_requests_are_batched_and_a_full_queue_returns_503(model, upload, monkeypatch):
    release, batch_sizes, predict_resized = threading.Event(), [], Model.predict_resized

    def predict_after_release(self, samples, images, rule):
        release.wait(60)
        batch_sizes.append(len(samples))
        return predict_resized(self, samples, images, rule)

    monkeypatch.setattr(Model, "predict_resized", predict_after_release)
    monkeypatch.setattr(Batcher, "capacity", 1)
    monkeypatch.setattr(app, "MIN_QUEUE_SIZE", 24)

    async def send_burst(client):
        requests = [asyncio.create_task(client.post("/predict", files=upload)) for _ in range(27)]
        for response in itertools.islice(asyncio.as_completed(requests), 3):
            await response
        release.set()
        return [response.status_code for response in await asyncio.gather(*requests)]

    assert sorted(run_client(create_app(model), send_burst)) == [200] * 24 + [503] * 3
    assert sum(batch_sizes) == 24 and max(batch_sizes) > 1


def test_failed_batch_returns_500_and_the_next_one_runs(model, upload, monkeypatch):
    errors, predict_resized = [partnet.PartnetError("/secret/path")], Model.predict_resized

    def fail_once(*arguments, **keywords):
        if errors:
            raise errors.pop()
        return predict_resized(*arguments, **keywords)

    async def send_twice(client):
        return [await client.post("/predict", files=upload) for _ in range(2)]

    monkeypatch.setattr(Model, "predict_resized", fail_once)
    first, second = run_client(create_app(model), send_twice)
    assert (first.status_code, second.status_code) == (500, 200) and "secret" not in first.text


def test_unfinished_uploads_do_not_block_other_requests(server, upload):
    head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\nExpect: 100-continue\r\n"
    with ExitStack() as stack:
        for _ in range(100):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
            connection.sendall(f"{head}Content-Type: {MULTIPART_HEADERS['content-type']}\r\n\r\n".encode())
            assert b"100 Continue" in connection.recv(100)  # The application is now reading the body.
            connection.sendall(PART_HEADER)
        assert httpx.post(f"{server.url}/predict", files=upload, timeout=60, trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("limit", "value", "chunk_bytes", "expected_status"),
    [
        ("UPLOAD_TIMEOUT_SECONDS", 0.2, 1, 408),
        ("MAX_UPLOAD_BYTES", 1000, 500, 413),
        ("MAX_SPOOLED_BYTES", 1000, 500, 503),
    ],
)
def test_endless_upload_is_cut_off(model, monkeypatch, limit, value, chunk_bytes, expected_status):
    monkeypatch.setattr(uploads, limit, value)

    async def stream_body():
        yield PART_HEADER
        while True:
            yield bytes(chunk_bytes)
            await asyncio.sleep(0.01)

    def send_body(client):
        return client.post("/predict", content=stream_body(), headers=MULTIPART_HEADERS)

    assert run_client(create_app(model), send_body).status_code == expected_status


def test_uploads_in_memory_stay_within_their_budget(model, upload, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_LOADED_BYTES", 2.5 * len(upload["file"]))
    create_record, active_counts = app.PredictionService._create_record, [0]

    async def count_active(*arguments):
        active_counts.append(active_counts[-1] + 1)
        record = await create_record(*arguments)
        active_counts.append(active_counts[-1] - 1)
        return record

    async def send_burst(client):
        return await asyncio.gather(*(client.post("/predict", files=upload) for _ in range(8)))

    monkeypatch.setattr(app.PredictionService, "_create_record", count_active)
    assert [response.status_code for response in run_client(create_app(model), send_burst)] == [200] * 8
    assert max(active_counts) == 2


def test_http_agrees_with_python_for_a_paper_recipe(paper_model, discs):
    paths = sorted(discs.glob("test/*/*"))

    async def send_all(client):
        return await asyncio.gather(*(client.post("/predict", files={"file": path.read_bytes()}) for path in paths))

    responses = run_client(create_app(paper_model), send_all)
    for response, expected in zip(responses, paper_model.predict_many(paths), strict=True):
        assert response.json()["top5"] == pytest.approx(expected.probabilities, abs=1e-4)
