"""A store or result is replaced whole, on a disk or on S3, whoever else is writing and whatever fails."""

import itertools
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from store_helpers import files_under, stored

import raybp
from raybp.files import staging
from raybp.files.folder import Folder
from raybp.files.reading import read_text
from raybp.files.writing import text_output
from raybp.store.parts import parquet_bytes
from raybp.store.result_files import ResultFiles, ResultPart, new_result

_numbers = itertools.count()


@dataclass
class Result:
    """Version n has n files, each with the one row n."""

    location: str

    def write(self, version):
        with new_result(self.location) as staged:
            content = parquet_bytes(pa.table({"variable": [version]}))
            pieces = [ResultPart(first, 1, 1, 0, 0).written_to(staged, content) for first in range(version)]
            ResultFiles(staged, pieces, {"log_z": version})

    def version(self):
        """Return the whole version that a plain Parquet reader finds, or None if it refuses to read."""
        system, path = fs.FileSystem.from_uri(self.location)
        try:
            rows = pq.read_table(path, filesystem=system)["variable"].to_pylist()
        except pa.ArrowInvalid:
            with pytest.raises(raybp.FormatError, match="cut short"):
                ResultFiles.open(self.location)
            return None
        assert set(rows) == {len(rows)} == {ResultFiles.open(self.location).summary["log_z"]}
        return len(rows)

    def is_tidy(self):
        return len(files_at(self.location)) == self.version() + 1


class Store(Result):
    """Version n is a grid of n by n variables, in one part."""

    def write(self, version):
        raybp.save(raybp.generate.ising(version), self.location)

    def version(self):
        return round(raybp.load(self.location).read().variable_count ** 0.5)

    def is_tidy(self):
        return len(files_at(self.location)) == 3


def files_at(location):
    system, path = fs.FileSystem.from_uri(location)
    return [each for each in system.get_file_info(fs.FileSelector(path, recursive=True)) if each.is_file]


@pytest.fixture(params=["disk", "disk without locks", "s3"])
def place(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return request.getfixturevalue("s3")(f"{next(_numbers)}.raybp")
    if request.param == "disk without locks":
        monkeypatch.setitem(sys.modules, "fcntl", None)
    return str(tmp_path / "place.raybp")


def before_each_change(patch, hook):
    """Call hook(name of the operation, file) before a folder is changed."""
    for name in ("write", "move", "delete", "remove"):

        def changed(self, file, *more, name=name, change=getattr(Folder, name)):  # noqa: B008
            hook(name, file)
            return change(self, file, *more)

        patch.setattr(Folder, name, changed)


@pytest.mark.parametrize("kind", [Store, Result])
def test_writers_that_start_together_leave_one_whole_version(place, kind):
    target, barrier = kind(place), threading.Barrier(3)

    def write(version):
        barrier.wait()
        with suppress(raybp.RaybpError):
            target.write(version)
            return version

    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            succeeded = set(pool.map(write, [2, 3, 4])) - {None}
        assert target.version() in succeeded


@pytest.mark.parametrize("kind", [Store, Result])
def test_a_writer_that_stops_at_any_step_harms_no_later_one(place, kind, monkeypatch):
    """Until it wakes, the stopped writer cannot be told from one that was killed."""
    monkeypatch.setattr(staging, "PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr(staging, "_MOST_SECONDS_ASLEEP", 0.0)
    target, found = kind(place), []

    def interrupt(operation, file):
        if not (operation == "write" and file.endswith("writing")) and next(steps) == moment:
            found.append(target.version())
            with suppress(raybp.RunError):
                target.write(1)
                assert target.version() == 1
                found.append("overtaken")

    for moment in itertools.count(2, 4) if place.startswith("s3:") else itertools.count():  # noqa: B007 - interrupt reads it.
        target.write(2)
        assert target.is_tidy()
        steps, found = itertools.count(), []
        with monkeypatch.context() as patch, suppress(raybp.RaybpError):
            before_each_change(patch, interrupt)
            target.write(3)
        if not found:
            break
        assert found[0] in (2, 3) or (kind is Result and found[0] is None)
        assert target.version() == (1 if "overtaken" in found else 3)
    assert moment > 4


@pytest.mark.parametrize("kind", [Store, Result])
def test_a_kill_at_any_moment_leaves_a_whole_version_on_disk(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(staging, "PATIENCE_SECONDS", 1e9)  # The next writer must not have to wait.
    target, found = kind(str(tmp_path / "place.raybp")), set()
    for moment in itertools.count(0, 3):
        target.write(2)
        assert target.is_tidy() and os.listdir(tmp_path) == ["place.raybp"]
        if not (child := os.fork()):
            events = itertools.count(moment, -1)
            sys.addaudithook(lambda *_, left=events: next(left) or os.kill(os.getpid(), signal.SIGKILL))
            try:
                target.write(3)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        found.add(target.version())
        if not killed:
            break
    assert found - {None} == {2, 3} and (None not in found or sys.platform != "linux")


@pytest.mark.parametrize("forbidden", ["", "part-00001"], ids=["any file", "an old part"])
def test_a_delete_that_fails_on_s3_leaves_the_old_result(s3, forbidden, monkeypatch):
    target = Result(s3(f"undeletable{next(_numbers)}"))
    target.write(2)
    system, root = fs.FileSystem.from_uri(target.location)
    locked = [each.path for each in files_at(target.location) if each.base_name.startswith(forbidden)]

    class Forbidding:
        def __getattr__(self, name):
            return getattr(system, name)

        def delete_file(self, path):
            if path in locked or not forbidden:
                raise OSError("Access denied")
            system.delete_file(path)

        def move(self, source, target):
            system.copy_file(source, target)
            self.delete_file(source)

    with monkeypatch.context() as patch, pytest.raises(raybp.FormatError, match="Access denied"):
        patch.setattr("raybp.files.folder.filesystem_of", lambda _: (Forbidding(), root))
        target.write(3)
    assert target.version() == 2


@pytest.mark.parametrize(("kind", "index"), [(Store, "manifest.json"), (Result, "_result.json")])
@pytest.mark.parametrize(
    "text", ['{"name": "app"}', '{"format": "other"}', '{"files": [{"format": "raybp-model"}]}', "[]", ""]
)
def test_another_programs_index_is_never_touched(tmp_path, kind, index, text):
    (tmp_path / "site.raybp").mkdir()
    (tmp_path / "site.raybp" / index).write_text(text)
    before = files_under(tmp_path)
    with pytest.raises(raybp.FormatError, match="not empty"):
        kind(str(tmp_path / "site.raybp")).write(2)
    with pytest.raises(raybp.FormatError, match=f"no {index} that raybp wrote"):
        (raybp.load if kind is Store else ResultFiles.open)(tmp_path / "site.raybp")
    assert files_under(tmp_path) == before


@pytest.mark.parametrize(("kind", "index"), [(Store, "manifest.json"), (Result, "_result.json")])
def test_a_damaged_one_is_replaced_and_a_users_files_stay(tmp_path, kind, index):
    folder = tmp_path / "place.raybp"
    target = kind(str(folder))
    target.write(2)
    folder.chmod(0o750)
    target.write(2)
    (folder / index).write_text('{"form')
    (folder / "_notes.txt").write_text("mine")
    target.write(3)
    assert (target.version(), (folder / "_notes.txt").read_text()) == (3, "mine")
    assert folder.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "version 3.*later raybp"), ({"parts": [{"file": ["../x", 1, ""]}]}, "damaged")],
)
def test_a_changed_result_index_is_refused(tmp_path, change, message):
    Result(str(tmp_path)).write(1)
    index = tmp_path / "_result.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(raybp.FormatError, match=message):
        ResultFiles.open(tmp_path)


@pytest.mark.parametrize("output", ["model.raybp", "model.raybp/out", "link/out"])
def test_a_result_is_kept_out_of_its_own_store(tmp_path, output):
    engine = raybp.Engine(stored(raybp.generate.ising(2), tmp_path))
    before = files_under(tmp_path / "model.raybp")
    (tmp_path / "link").symlink_to("model.raybp")
    with pytest.raises(raybp.FormatError, match="store that it comes from"):
        engine.marginals(output=tmp_path / output)
    assert files_under(tmp_path / "model.raybp") == before


def test_single_files_on_s3(s3):
    with text_output(s3("note.txt.xz")) as stream:
        stream.write("old")
    with pytest.raises(KeyboardInterrupt), text_output(s3("note.txt.xz")) as stream:
        stream.write("half")
        raise KeyboardInterrupt
    assert read_text(s3("note.txt.xz")) == "old"
    with pytest.raises(raybp.FormatError, match=r"^s3://graphs/absent.txt: Cannot read.*No such file"):
        read_text(s3("absent.txt"))
    wrong = s3("note.txt.xz").replace("://", "://Ke5:Xa1%2FYb2@")
    for use in (read_text, lambda uri: text_output(uri).__enter__()):
        with pytest.raises(raybp.FormatError, match=r"^s3://graphs/note.txt.xz: Cannot") as refusal:
            use(wrong)
        assert not [piece for piece in ("Ke5", "Xa1", "Yb2", "127.0.0.1") if piece in str(refusal.value)]
