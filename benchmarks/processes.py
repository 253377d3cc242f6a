"""Running the command in a subprocess, and measuring its time and peak memory. This needs Linux."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from partnet.cache import get_cache_directory

# A child's peak memory is never reported below its parent's, so a small launcher starts the command.
LAUNCHER = """
import json, os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
print(json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": usage.ru_maxrss / 1000}))
sys.exit(bool(status))
"""


def start_command(*arguments: object, **options) -> subprocess.Popen:
    return subprocess.Popen(_build_command(arguments), text=True, env=_get_environment(), **options)


def measure_command(*arguments: object) -> dict[str, float]:
    launch = [sys.executable, "-S", "-c", LAUNCHER, *_build_command(arguments)]
    return json.loads(subprocess.check_output(launch, env=_get_environment()))


def get_peak_memory_mb(process: subprocess.Popen) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000


def _build_command(arguments: tuple[object, ...]) -> list[str]:
    return [sys.executable, "-m", "partnet", *map(str, arguments)]


def _get_environment() -> dict[str, str]:
    """pip compiles bytecode when it installs. Where that is turned off, the first command compiles it instead."""
    environment = dict(os.environ)
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):
        environment.setdefault("PYTHONPYCACHEPREFIX", str(get_cache_directory() / "bytecode"))
    return environment
