import errno
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import restride
from restride.io import libc
from restride.io.atomic import replacing, replacing_folder
from tests.refusals import refused


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(restride.Error) as caught, replacing(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.reason == "DISK_FULL" and str(path) in caught.value.message
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux syncs early")
def test_a_failure_that_only_an_early_sync_sees_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        has_failed.set()
        raise OSError(errno.EIO, "Input/output error")

    has_failed, path = threading.Event(), tmp_path / "model"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fdatasync", fail)
    monkeypatch.setattr(os, "major", lambda device: 8)
    with pytest.raises(restride.Error, match="Input/output error"), replacing(path) as file:
        file.write(os.urandom(4 << 20))
        assert has_failed.wait(60)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_program_can_save_as_it_exits(tmp_path):
    path = tmp_path / "w.safetensors"
    program = "import atexit, sys, numpy, restride; weights = {'w': numpy.arange(3)}; "
    program += "restride.prepare(weights, sys.argv[1]); weights['w'] += 1; "
    program += "atexit.register(restride.prepare, weights, sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, path], check=True)
    assert safetensors.numpy.load_file(path)["w"].tolist() == [1, 2, 3]


def test_a_daemon_thread_that_is_writing_does_not_keep_its_program_from_ending(tmp_path):
    program = """
import sys, threading, numpy, restride
def stall(*_):
    is_writing.set()
    threading.Event().wait()
is_writing, job = threading.Event(), ({"w": numpy.arange(3)}, sys.argv[1])
threading.Thread(target=restride.prepare, args=job, kwargs={"progress": stall}, daemon=True).start()
is_writing.wait()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "w.safetensors"], check=True, timeout=30)


def test_a_private_file_stays_private(tmp_path):
    path = tmp_path / "model"
    path.touch(0o600)
    with replacing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_the_target_of_a_link_is_left_alone(tmp_path):
    (tmp_path / "blob").write_bytes(b"old")
    (tmp_path / "link").symlink_to("blob")
    with replacing(tmp_path / "link") as file:
        file.write(b"new")
    assert [(tmp_path / name).read_bytes() for name in ("blob", "link")] == [b"old", b"new"]


def test_a_folder_is_refused(tmp_path):
    with refused("CANNOT_WRITE", "folder"), replacing(tmp_path):
        pass


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    path = tmp_path / "model"
    path.touch()
    os.chown(path, 12345, 12346)
    with replacing(path):
        pass
    assert (path.stat().st_uid, path.stat().st_gid) == (12345, 12346)


PAUSED_COMMAND = """
import os, signal, sys, time
from restride.cli.app import run

signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.fsync = lambda descriptor: (print(flush=True), time.sleep(60))
run()
"""


@pytest.mark.parametrize("format", ["bundle", "folder"])
@pytest.mark.parametrize("stop", [signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_job_leaves_nothing_and_a_running_one_is_left_alone(embedded, tmp_path, stop, format):
    np.save(tmp_path / "w.npy", np.ones(3))
    command = [sys.executable, "-c", PAUSED_COMMAND, "prepare", "w.npy", "out", "--format", format]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            embedded.prepare(tmp_path / "w.npy", tmp_path / "other.safetensors")
            assert len(list(tmp_path.glob(".restride-*"))) == 1
        finally:
            job.send_signal(stop)
    if stop == signal.SIGKILL:
        embedded.prepare(tmp_path / "w.npy", tmp_path / "other.safetensors")
    assert sorted(os.listdir(tmp_path)) == ["other.safetensors", "w.npy"]


def test_another_hosts_partial_file_is_removed_only_when_it_is_old(tmp_path):
    recent, old = (tmp_path / f".restride-{digit * 16}.partial" for digit in "01")
    recent.touch()
    old.touch()
    os.utime(old, (0, 0))
    with replacing(tmp_path / "model"):
        pass
    assert (recent.exists(), old.exists()) == (True, False)


def test_an_output_named_for_another_format_is_refused(run_cli, tmp_path):
    np.save(tmp_path / "w.npy", np.ones(3))
    outcome = run_cli("prepare", tmp_path / "w.npy", tmp_path / "out.onnx")
    assert outcome.exit_code == 1
    assert "OUTPUT_HAS_OTHER_FORMAT" in outcome.stderr and "does not write .onnx files" in outcome.stderr
    assert os.listdir(tmp_path) == ["w.npy"]
    assert run_cli("prepare", tmp_path / "w.npy", tmp_path / "out.safetensors").stderr == ""


@pytest.mark.parametrize("format", ["safetensors", "folder"])
def test_an_alignment_that_the_format_lacks_is_not_claimed(embedded, tmp_path, format):
    np.save(tmp_path / "w.npy", np.ones(3))
    with pytest.warns(UserWarning, match="alignment 4096 is ignored"):
        embedded.prepare(tmp_path / "w.npy", tmp_path / "p", alignment=4096, format=format)
    assert restride.verify(tmp_path / "p").alignment_bytes == 1


def test_a_second_interrupt_leaves_no_partial_folder(tmp_path, monkeypatch):
    def interrupted(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), replacing_folder(tmp_path / "model", lambda: None) as folder:
        (folder / "weights").write_bytes(b"half")
        monkeypatch.setattr(os, "unlink", interrupted)
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux unmaps pages early")
def test_a_folder_of_many_files_unmaps_its_source_once(embedded, tmp_path, monkeypatch):
    source, unmapped = tmp_path / "source.safetensors", []
    safetensors.numpy.save_file({name: np.ones(100) for name in "abcd"}, source)
    monkeypatch.setattr(libc, "unmap_pages", lambda address, size_bytes: unmapped.append(size_bytes))
    embedded.prepare(source, tmp_path / "out", config={"model_type": "test"}, max_file_size=800)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 4
    assert unmapped == [source.stat().st_size]
