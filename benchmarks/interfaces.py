"""Each way to get labels for a list of image files."""

import json
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import partnet
from benchmarks.processes import start_command
from partnet.data.images import decode_image
from partnet.inference.onnx_session import import_onnx_runtime

CLIENT_COUNT = 16
BOUNDARY = "0b9f6a1c5d7e4f23"

type Interface = Callable[[list[Path]], list[str]]


def predict_in_python(model: partnet.Model, paths: list[Path]) -> list[str]:
    return [prediction.label for prediction in model.predict_many(paths)]


def create_script_interface(path: Path, canvas_size: int) -> Interface:
    """An exported file without partnet's backend, as docs/export.md advises for many images."""
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(path, options)
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["categories"])

    def predict_label(image_path: Path) -> str:
        pixels = np.asarray(decode_image(image_path, lambda size: min(1, canvas_size / max(size))).image)
        return class_names[session.run(None, {"photo": pixels})[0].argmax()]

    def predict(paths: list[Path]) -> list[str]:
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            return list(pool.map(predict_label, paths))

    return predict


@contextmanager
def start_server(model_path: Path) -> Iterator[tuple[Interface, subprocess.Popen]]:
    """Run `partnet serve` on a free loopback port, and yield its interface under concurrent load."""
    with start_command("serve", model_path, "--port=0", stderr=subprocess.PIPE) as server:
        try:
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r"http://\S+:(\d+)", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield partial(_predict_over_http, port), server
        finally:
            server.kill()


def _predict_over_http(port: int, paths: list[Path]) -> list[str]:
    """The clients share the server's cores, so they use the lightest HTTP library."""
    labels, pending = [""] * len(paths), iter(list(enumerate(paths)))
    prefix = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="image"\r\n\r\n'.encode()
    suffix, headers = f"\r\n--{BOUNDARY}--\r\n".encode(), {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}

    def run_client(_: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            for index, path in pending:
                connection.request("POST", "/predict", prefix + path.read_bytes() + suffix, headers)
                labels[index] = json.load(connection.getresponse())["label"]

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(run_client, range(min(CLIENT_COUNT, len(paths)))))
    return labels
