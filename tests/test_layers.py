"""The import direction between packages."""

import ast
import subprocess
import sys
from pathlib import Path

import partnet

ROOT = Path(partnet.__file__).parent
# From top to bottom. A module imports only from its own layer and from those below it.
TORCH_LAYERS = ["experiments", "training", "export", "comparison", "loading", "torch_backend", "tracing", "models"]
TORCH_FREE_LAYERS = ["reports", "delivery", "inference", "serialization", "evaluation", "data", "config"]
LAYERS = ["__init__", "__main__", "cli", "serve", *TORCH_LAYERS, *TORCH_FREE_LAYERS]


def get_layer_index(name):
    """Modules such as `files` and `errors` share the bottom layer."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def list_modules():
    return {path: path.relative_to(ROOT).with_suffix("").parts for path in sorted(ROOT.rglob("*.py"))}


def test_imports_point_down():
    violations = []
    for path, (package, *_) in list_modules().items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            for name in [f"{node.module}.{name}" for name in names] if isinstance(node, ast.ImportFrom) else names:
                root, imported_package, *_ = [*name.split("."), "__init__"]
                is_upward = get_layer_index(imported_package) < get_layer_index(package)
                if root == "partnet" and is_upward and package != "cli":
                    violations.append(f"{path.relative_to(ROOT)} imports {name}")
    assert violations == []


def test_the_prediction_layers_import_no_torch():
    packages = {"cli", "serve", "loading", *TORCH_FREE_LAYERS}
    modules = [
        ".".join(["partnet", *parts]).removesuffix(".__init__")
        for parts in list_modules().values()
        if parts[0] in packages or parts[0] not in LAYERS
    ]
    script = f"import sys, {', '.join(modules)}; print(sorted({{'torch', 'timm'}} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").strip() == "[]"
