"""Worker threads for torch on a CPU, each with its own share of the cores.

A small network's operations are short, so cores that split each operation spend much of their time synchronizing.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

MAX_WORKERS = 8  # More would contend for the GIL, and each holds a batch in memory.

# `torch.set_num_threads` also sets the count that new threads start with, so pools are created one at a time.
_thread_count_lock = threading.Lock()


def count_workers(device: torch.device) -> int:
    with _thread_count_lock:
        thread_count = torch.get_num_threads() if device.type == "cpu" else 1
    return thread_count // math.ceil(thread_count / MAX_WORKERS)


def create_worker_pool(worker_count: int) -> ThreadPoolExecutor:
    """Create threads that divide torch's intra-op threads between them. Every other thread keeps its count."""
    pool, barrier = ThreadPoolExecutor(worker_count), threading.Barrier(worker_count)
    with _thread_count_lock:
        thread_count = torch.get_num_threads()

        def initialize_worker(_: int) -> None:
            torch.get_num_threads()  # A thread's first call adopts the process's count, which would undo the next line.
            torch.set_num_threads(max(1, thread_count // worker_count))
            barrier.wait()

        try:
            list(pool.map(initialize_worker, range(worker_count)))
        finally:
            torch.set_num_threads(thread_count)
    return pool
