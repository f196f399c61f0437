import ctypes
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import residency
from residency import _library


@pytest.fixture
def tracker():
    with residency.Tracker() as t:
        yield t


def test_an_array_larger_than_the_budget_is_changed_a_tile_at_a_time(tracker):
    device, array = tracker.attach("sim", "1MiB"), np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    want, buffer = 2 * array, tracker.register(array)
    for lo in range(0, 1024, 64):
        device.prefetch(buffer.read(min(lo + 64, 1024), min(lo + 128, 1024)))
        with device.acquire(buffer.read_write(lo, lo + 64)) as lease:
            torch.from_dlpack(lease).mul_(2)
    buffer.flush()
    assert np.array_equal(array, want)
    assert device.stats()["peak"] <= 1 << 20
    assert device.stats()["uploaded"] == array.nbytes


def test_files_and_allocations_as_one_set(tmp_path):
    path = tmp_path / "numbers"
    path.write_bytes(b"head" + np.arange(12, dtype=np.int32).tobytes())
    with residency.Tracker("8MiB", tmp_path) as tracker:
        device = tracker.attach("sim")
        file, zeros = tracker.register_file(path, (3, 4), "int32", offset=4, writable=True), tracker.allocate((2, 4), "int32")
        with device.acquire_all(file.read_write(1, 3), zeros.read()) as (rows, more):
            np.from_dlpack(rows)[:] = np.from_dlpack(more) - 1
        with tracker.host.acquire(file.read(0, 0)) as empty:
            assert np.from_dlpack(empty).shape == (0, 4)
    assert np.fromfile(path, np.int32, offset=4).tolist() == [0, 1, 2, 3] + [-1] * 8


def test_a_lease_on_the_host_is_the_array_and_says_if_it_is_read_only(tracker):
    array = np.ones(8)
    with tracker.host.acquire(tracker.register(array).read()) as lease:
        assert np.shares_memory(np.from_dlpack(lease), array)
        assert not np.from_dlpack(lease).flags.writeable
        assert torch.from_dlpack(lease.__dlpack__()).sum() == 8  # the form with no version
    with pytest.raises(residency.ClosedError):
        np.from_dlpack(lease)


def test_a_capsule_names_a_cuda_device_and_orders_the_consumers_stream(tracker, monkeypatch):
    device, streams = tracker.attach("sim"), []
    device._dl_device = (2, 3)
    monkeypatch.setattr(_library.library(), "rsd_add_stream", lambda _, stream: streams.append(stream))
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    with device.acquire(tracker.allocate((5, 7), "f4").read()) as lease:
        capsule = lease.__dlpack__(stream=0x1234, max_version=(1, 0))
        assert (ctypes.c_int32 * 3).from_address(get(capsule, b"dltensor_versioned") + 40)[:] == [2, 3, 2]  # then ndim
        del capsule
        lease.__dlpack__(), lease.__dlpack__(stream=-1)
    assert streams == [0x1234, 1]


def test_a_tensor_keeps_its_lease(tracker):
    device = tracker.attach("sim", "1MiB")
    buffer = tracker.register(np.repeat(np.arange(16, dtype=np.uint8), 1 << 18).reshape(16, -1))
    with device.acquire(buffer.read(0, 1)) as lease:
        kept = torch.from_dlpack(lease)[0]
    for row in range(1, 16):
        device.acquire(buffer.read(row, row + 1)).release()
    assert kept.max() == 0
    for blocked in (tracker.close, buffer.unregister, lambda: device.acquire(buffer.write(0, 1))):
        with pytest.raises(residency.BusyError, match="tensor"):
            blocked()
    with pytest.raises(residency.BusyError, match="tensor"):
        device.acquire(buffer.read(4, 8))
    del kept
    buffer.unregister()


def test_a_write_that_raises_loses_its_rows(tracker):
    device, buffer = tracker.attach("sim"), tracker.allocate(8, "f4")
    with pytest.raises(KeyError), device.acquire(buffer.write()):
        raise KeyError
    with pytest.raises(residency.LostError):
        device.acquire(buffer.read())


def test_ctrl_c_ends_a_wait(tracker):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    device, buffer = tracker.attach("sim"), tracker.allocate(8, "f4")
    with device.acquire(buffer.write()), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        device.acquire(buffer.read())
    with device.acquire(buffer.read()) as lease:
        assert np.from_dlpack(lease).shape == (8,)


def test_a_wait_ends_with_the_other_threads_lease(tracker):
    buffer = tracker.allocate(1, "i4")
    writer = tracker.host.acquire(buffer.write())
    np.from_dlpack(writer)[0] = 7
    threading.Timer(0.05, writer.release).start()
    with tracker.attach("sim").acquire(buffer.read()) as lease:
        assert np.from_dlpack(lease)[0] == 7


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t: t.attach("tpu"), residency.InvalidError, "tpu"),
        (lambda t: t.attach("cuda:999"), (residency.DeviceError, residency.InvalidError), "CUDA"),
        (lambda t: t.register(np.ones((4, 4)).T), residency.InvalidError, "contiguous"),
        (lambda t: t.register(np.array([None])), residency.InvalidError, "object"),
        (lambda t: t.allocate((-1, -1), "f4"), residency.InvalidError, "negative"),
        (lambda t: t.allocate(4, "f4").read(2, 5), residency.InvalidError, "rows 2 up to 5"),
        (lambda t: t.register_file("missing", 1, "u1"), residency.FileError, "missing"),
        (lambda t: t.register_file(__file__, 1 << 30, "u1"), residency.FileError, "test_arrays"),
        (lambda t: t.host.acquire(t.register_file(__file__, 1, "u1").write()), residency.InvalidError, "read-only"),
        (lambda t: t.host.acquire(t.allocate(4, "u1")), residency.InvalidError, "access"),
        (lambda t: t.attach("sim", 1024).acquire(t.allocate(2048, "u1").read()), residency.OutOfMemoryError, "sim"),
    ],
)
def test_bad_input(tracker, call, error, text):
    with pytest.raises(error, match=text):
        call(tracker)


def test_sizes(tracker):
    for size, want in {"6GiB": 6 << 30, " 1.5 mib": 3 << 19, "2MB": 2_000_000, "4096": 4096, np.int64(512): 512}.items():
        assert tracker.attach("sim", size).stats()["budget"] == want
    for size in (0, -1, 1.5, True, "", "6G", "lots", 2**64):
        with pytest.raises(residency.InvalidError, match="budget"):
            tracker.attach("sim", size)


def test_a_fork_fails_at_once_and_an_open_tracker_does_not_spoil_the_exit():
    program = """if True:
        import os, sys, numpy, residency
        t = residency.Tracker()
        lease = t.attach("sim").acquire(t.register(numpy.ones(8)).read())
        kept = numpy.from_dlpack(lease)
        if os.fork() == 0:
            del lease, kept
            try:
                t.host.stats()
            except residency.ForkedError:
                sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("7\n", "")


def test_calls_that_wait_work_after_the_main_thread_has_ended():
    program = """if True:
        import atexit, threading, numpy, residency
        t = residency.Tracker()
        buffer = t.register(numpy.ones(8))
        atexit.register(t.close)
        threading.Thread(target=lambda: (threading.main_thread().join(), buffer.flush())).start()
    """
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""


def test_arguments_of_the_wrong_type_are_named():
    with residency.Tracker() as tracker:
        with pytest.raises(residency.InvalidError, match=r"torch\.float32"):
            tracker.allocate(4, torch.float32)
        with pytest.raises(residency.InvalidError, match=r"4\.5"):
            tracker.allocate(4.5, np.float32)
        with pytest.raises(residency.InvalidError, match="not a list"):
            tracker.host.acquire_all([tracker.allocate(4, np.float32).read()])
