import errno
import os
import signal
import subprocess
import sys

import pytest
from format_samples import written

from raybp.errors import FormatError
from raybp.files.writing import atomic_output


def test_the_old_file_stays_until_the_new_one_is_complete(tmp_path):
    path = written(tmp_path, "out.png", "old")
    path.chmod(0o640)
    with atomic_output(str(path)) as temporary:
        temporary.write_text("new")
        assert (temporary.parent, temporary.suffix, path.read_text()) == (tmp_path, ".png", "old")
    assert (path.read_text(), path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == ("new", 0o640, [path])


def test_a_new_file_has_ordinary_permissions(tmp_path):
    with atomic_output(tmp_path / "new") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "new").stat().st_mode == written(tmp_path, "ordinary", "").stat().st_mode


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), FormatError)],
)
def test_a_failure_leaves_only_the_old_file(tmp_path, failure, raised):
    path = written(tmp_path, "out", "old")
    with pytest.raises(raised), atomic_output(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize(("name", "cause"), [("absent/out", "absent does not exist"), ("", "is a directory")])
def test_a_bad_place_is_named(tmp_path, name, cause):
    with pytest.raises(FormatError, match=cause), atomic_output(tmp_path / name):
        pass


def test_a_link_is_written_through(tmp_path):
    target, link = written(tmp_path, "target", "old"), tmp_path / "link"
    link.symlink_to(target)
    with atomic_output(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with atomic_output(tmp_path / "pipe") as temporary:
            temporary.write_text("new")
        assert reader.read() == "new"


def test_redirected_standard_output_is_added_to(tmp_path):
    code = "from raybp.files.writing import *\nwith atomic_output('/dev/stdout') as p: p.write_text('new')"
    log = written(tmp_path, "log", "old ")
    with log.open("a") as stream:
        subprocess.run([sys.executable, "-c", code], stdout=stream, check=True)
    assert log.read_text() == "old new"


def test_a_killed_writers_file_is_cleared_and_a_live_writers_is_not(tmp_path):
    path, mine = tmp_path / "out.csv", written(tmp_path, ".backup.out.csv", "mine")
    if not (child := os.fork()):
        with atomic_output(path):
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(list(tmp_path.iterdir())) == 2
    with atomic_output(path) as slow:
        slow.write_text("slow")
        with atomic_output(path) as quick:
            quick.write_text("quick")
        assert set(tmp_path.iterdir()) == {mine, path, slow}
    assert path.read_text() == "slow"
