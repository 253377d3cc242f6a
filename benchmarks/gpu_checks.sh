#!/usr/bin/env bash
# Run the GPU tests, then time models beside the DataLoader-fed baseline. It needs no network.
# Usage, from the repository root: bash benchmarks/gpu_checks.sh DATA MODEL...
set -uo pipefail
export HF_HUB_OFFLINE=1
status=0
python -m pytest -q -rs --tb=short tests/torch_backend/test_gpu.py || status=1
python -m benchmarks.ratios "$@" --offline --http || status=1
exit "$status"
