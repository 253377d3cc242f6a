import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from partnet.inference.workers import map_in_workers
from partnet.torch_backend.workers import count_workers, create_worker_pool

TWO_WORKERS = SimpleNamespace(worker_count=2, create_worker_pool=lambda: create_worker_pool(2))


@pytest.fixture
def four_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous_count)


def get_new_thread_count():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_workers_run_concurrently_divide_the_cores_and_keep_the_order(four_threads):
    barrier = threading.Barrier(2, timeout=10)

    def get_thread_count(index):
        barrier.wait()
        return index, torch.get_num_threads()

    assert list(map_in_workers(get_thread_count, range(10), TWO_WORKERS)) == [(index, 2) for index in range(10)]


def test_workers_leave_other_threads_all_cores(four_threads):
    results = map_in_workers(abs, range(100), TWO_WORKERS)
    next(results)
    assert (torch.get_num_threads(), get_new_thread_count()) == (4, 4)


def test_workers_created_from_six_threads_restore_the_thread_count(four_threads):
    for _ in range(20):
        with ThreadPoolExecutor(6) as callers:
            list(callers.map(lambda _: list(map_in_workers(abs, range(8), TWO_WORKERS)), range(6)))
    assert get_new_thread_count() == 4


def test_map_in_workers_gives_a_short_job_all_cores(four_threads):
    assert list(map_in_workers(lambda _: torch.get_num_threads(), range(3), TWO_WORKERS)) == [4, 4, 4]


def test_map_in_workers_raises_an_error_in_order():
    results = map_in_workers(lambda index: 1 // (5 - index), range(10), TWO_WORKERS)
    assert [next(results) for _ in range(5)] == [0, 0, 0, 0, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(("thread_count", "expected"), [(1, 1), (2, 2), (8, 8), (10, 5), (64, 8)])
def test_count_workers_gives_at_most_eight(monkeypatch, thread_count, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    assert (count_workers(torch.device("cpu")), count_workers(torch.device("cuda"))) == (expected, 1)
