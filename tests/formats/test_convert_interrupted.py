"""A conversion that is killed, or that runs out of disk, at each of its changes to the file system in turn."""

import errno
import functools
import itertools
import os
import resource
import shutil
import signal
import sys
import traceback

import pytest
from saved_runs import contents, copy_of, saved

import harness
from harness.errors import CheckpointError, HarnessError
from harness.formats import conversion
from harness.formats.universal import destination

CREATING = {"open", "os.mkdir", "os.link"}
CHANGING = {*CREATING, "os.rename", "os.remove", "os.rmdir", "ctypes.dlsym"}  # the last comes just before the exchange
FULL, KILLED = 3, -signal.SIGKILL

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def convert_in_child(source, output, prepare, **target):
    """Returns the exit status of a process that converts after calling `prepare`."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(300)
        prepare()
        conversion.convert(source, output, workers=2, durable=False, **target)
        status = 0
    except HarnessError as error:
        is_clear = str(error).startswith(str(output)) and any(os.strerror(n) in str(error) for n in (28, errno.EFBIG))
        status = FULL if is_clear else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def from_change(first, events, action):
    counter = itertools.count()

    def hook(event, arguments):
        is_change = event in events and (event != "open" or arguments[2] & os.O_CREAT)
        if is_change and next(counter) >= first:
            action()

    sys.addaudithook(hook)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Disk:
    """A folder with a source and, but for a first conversion, the output of an earlier step."""

    def __init__(self, tmp_path, situation):
        self.old, self.new = (contents(harness.convert(saved("zero2", n), tmp_path / str(n))) for n in (2, 3))
        self.start, self.folder, self.is_first = tmp_path / "start", tmp_path / "run", situation == "first"
        self.source, self.output = self.folder / "global_step3", self.folder / "universal"
        copy_of("zero2", self.start)
        earlier = harness.convert(saved("zero2", 2), self.start / ("earlier" if self.is_first else "universal"))
        if situation == "recovering":
            earlier.rename(self.start / ".universal.previous")
            (self.start / "latest_universal").write_text(".universal.previous")

    def reset(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self.start, self.folder, copy_function=os.link)

    def assert_sound(self, can_be_absent):
        """Returns what a load would get."""
        assert contents(self.source) == contents(saved("zero2"))
        named = contents(self.folder / (self.folder / "latest_universal").read_text())
        assert named in (self.old, self.new)
        if self.output.exists() or not can_be_absent:
            assert contents(self.output) in (self.old, self.new)
        return "old" if named == self.old else "new"

    def assert_the_next_conversion_cleans_up(self):
        conversion.convert(self.source, self.output, durable=False)
        assert contents(self.output) == self.new
        assert (self.folder / "latest_universal").read_text() == "universal"
        assert {path.name for path in self.folder.iterdir()} - {"earlier"} == {
            "global_step3",
            "universal",
            "latest_universal",
        }


@pytest.fixture(params=["first", "overwriting", "no exchange", "recovering"])
def situation(request, monkeypatch):
    if request.param in ("no exchange", "recovering"):
        monkeypatch.setattr(destination, "_exchange", lambda *_: False)  # as on a network file system
    return request.param


def changes_in(disk, tmp_path, events):
    """The changes worth stopping at: those in the output's folder itself, and some of the many inside it."""
    log = tmp_path / "changes"

    def record():
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

        def hook(event, arguments):
            if event in events and (event != "open" or arguments[2] & os.O_CREAT):
                is_outer = event == "ctypes.dlsym" or os.path.dirname(arguments[0]) == str(disk.folder)  # noqa: PTH120
                os.write(descriptor, b"1" if is_outer else b"0")

        sys.addaudithook(hook)

    disk.reset()
    assert convert_in_child(disk.source, disk.output, record) == 0
    return [index for index, is_outer in enumerate(log.read_text()) if is_outer == "1" or index % 9 == 0]


def test_a_kill_at_any_moment(situation, tmp_path):
    disk, loaded = Disk(tmp_path, situation), set()
    for change in changes_in(disk, tmp_path, CHANGING):
        disk.reset()
        prepare = functools.partial(from_change, change, CHANGING, kill)
        assert convert_in_child(disk.source, disk.output, prepare) == KILLED
        loaded.add(disk.assert_sound(can_be_absent=situation != "overwriting"))
        disk.assert_the_next_conversion_cleans_up()
    assert loaded == {"old", "new"}


def test_a_disk_that_fills_at_any_moment(situation, tmp_path):
    disk, statuses = Disk(tmp_path, situation), set()
    for change in changes_in(disk, tmp_path, CREATING):
        disk.reset()
        prepare = functools.partial(from_change, change, CREATING, fill_the_disk)
        statuses.add(status := convert_in_child(disk.source, disk.output, prepare))
        assert disk.assert_sound(can_be_absent=situation in ("first", "recovering")) == ("old" if status else "new")
        assert not (disk.folder / ".universal.partial").exists()
    assert statuses - {0} == {FULL}


@pytest.mark.parametrize("limit", [0, 500, 2000])
def test_a_write_that_the_kernel_cuts_short(limit, tmp_path):
    disk = Disk(tmp_path, "overwriting")
    disk.reset()
    prepare = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    assert convert_in_child(disk.source, disk.output, prepare) == FULL
    assert contents(disk.folder) == contents(disk.start)


def test_an_interrupt_leaves_nothing(tmp_path):
    def interrupt(stage, done, total):
        if stage == "writing" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        conversion.convert(saved("zero2"), tmp_path / "universal", progress=interrupt)
    assert not contents(tmp_path)


def test_two_conversions_cannot_write_one_folder(tmp_path):
    with destination.staged(tmp_path / "universal", durable=False) as staging:
        (staging / "first").touch()
        with pytest.raises(CheckpointError, match="another conversion is writing"):
            harness.convert(saved("zero2"), tmp_path / "universal")
    assert contents(tmp_path / "universal") == {"first": b""}


def test_every_file_is_on_the_disk_before_the_output_takes_its_name(tmp_path, monkeypatch):
    flushed, output = set(), tmp_path / "universal"
    monkeypatch.setattr(os, "fsync", lambda descriptor: output.exists() or flushed.add(os.fstat(descriptor).st_ino))
    harness.convert(saved("zero2"), output)
    assert flushed >= {path.stat().st_ino for path in (*output.rglob("*"), output, tmp_path / "latest_universal")}
