from typing import Annotated

from typer import Option

from partnet.cli import options
from partnet.errors import import_extra

Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 selects a free one.")]


def serve(
    model: options.ModelPath,
    host: Annotated[str, Option(help="The address to listen on. The server has no authentication.")] = "127.0.0.1",
    port: Port = 8000,
    examples: options.ExampleData = None,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    root: options.Root = None,
    device: options.Device = None,
    float32: options.Float32 = False,
) -> None:
    """Start a web page and an HTTP API for a model."""
    check_serve_extra()
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    import partnet
    from partnet.serve.app import create_app
    from partnet.serve.server import create_listener, run_server

    def load_explainer() -> partnet.Explainer:
        loaded_model = partnet.load(model, device=device, precision="float32" if float32 else "auto")
        loaded_model.predict(np.zeros((64, 64, 3), np.uint8))  # Warm-up: the first call initializes the backend.
        return partnet.Explainer(loaded_model, examples, reading=partnet.Reading(path_column, label_column, root))

    # OpenMP keeps workers for each thread that has computed, until that thread ends. With more workers than cores,
    # they sleep between operations, which can double the latency of a single request.
    with ThreadPoolExecutor(1) as loading_thread:
        explainer = loading_thread.submit(load_explainer).result()
    with create_listener(host, port) as listener:
        run_server(create_app(explainer), listener, host)


def check_serve_extra() -> None:
    for module in ("starlette", "uvicorn", "python_multipart"):
        import_extra(module, "serve")
