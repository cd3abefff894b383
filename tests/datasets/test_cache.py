import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from datamod.cli.commands.cache import main
from datamod.datasets.cache import arrays_of, building, cache_folder, cached
from datamod.errors import ConfigError

# Says when it is inside the build, and goes on when its input is closed.
BUILDER = """
import sys
import numpy as np
from datamod.datasets.cache import cached

def build(draft):
    draft.save("bytes", np.full(100_000, 7, "u1"))
    print("building", flush=True)
    sys.stdin.read()
    return {}

print(cached("test", "data", ["data"], {}, build).arrays["bytes"].sum())
"""


@pytest.fixture(autouse=True)
def data():
    Path("data").write_bytes(b"abc")


@pytest.fixture
def start():
    started = []

    def start(prelude=""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # -B, as a limit on file size would cut short the bytecode that Python writes
        command = [sys.executable, "-B", "-c", prelude + BUILDER]
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class Reader:
    builds = 0

    def build(self, draft):
        self.builds += 1
        draft.save("bytes", np.frombuffer(Path("data").read_bytes(), np.uint8))
        return {"size": 3}

    def __call__(self, file="data", **settings):
        return cached("test", file, [file], settings, self.build).arrays["bytes"].tobytes()


def stored(pattern):
    return sorted(cache_folder().glob(f"entries/{pattern}"))


def test_an_entry_is_built_once_however_its_files_are_spelled():
    read = Reader()
    Path("link").symlink_to(".")
    assert read() == read(Path("data").absolute()) == read("link/data") == b"abc"
    assert read.builds == 1
    read(size=2)
    assert read.builds == 2


def test_arrays_are_read_only_and_pickle_as_their_place():
    entry = arrays_of(True, "test", "data", [], {}, lambda: ({"a": np.ones(100_000)}, {"n": 1}))
    assert entry.meta == {"n": 1} and not entry.arrays["a"].flags.writeable
    sent = pickle.dumps(entry)
    assert len(sent) < 1000
    assert pickle.loads(sent).arrays["a"].sum() == 100_000


@settings(max_examples=25)
@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_comes_back_as_it_was(array):
    key = {"array": repr((array.dtype, array.shape, array.tobytes()))}
    found = arrays_of(True, "test", "data", [], key, lambda: ({"a": array.T}, {})).arrays["a"]
    assert (found.dtype, found.shape) == (array.dtype, array.T.shape)
    assert found.tobytes() == array.T.tobytes()


def test_an_edit_that_keeps_size_and_time_is_noticed():
    read, before = Reader(), os.stat("data")
    read()
    Path("data").write_bytes(b"xyz")
    os.utime("data", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read() == b"xyz"


def test_an_edit_behind_a_link_is_noticed():
    Path("link").symlink_to("data")
    Reader()("link")
    Path("data").write_bytes(b"xyz")
    assert Reader()("link") == b"xyz"


def test_a_file_that_changes_during_the_build_leaves_no_entry():
    def build(draft):
        Reader().build(draft)
        Path("data").write_bytes(b"xyz")
        return {}

    with pytest.raises(ConfigError, match="data changed while it was being cached"):
        cached("test", "data", ["data"], {}, build)
    assert not stored("*.entry") + stored("*.draft")
    assert Reader()() == b"xyz"


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("0.bin", lambda content: content[:-1]),
        ("0.bin", lambda content: b"abd"),
        ("0.bin", None),
        ("entry.json", lambda content: content[:40]),
        ("entry.json", lambda content: content.replace(b'"size": 3', b'"size": 4')),
        ("entry.json", lambda content: json.dumps(json.loads(content) | {"version": 2}).encode()),
        ("entry.json", None),
    ],
)
def test_a_damaged_entry_is_rebuilt(name, damage):
    read = Reader()
    read()
    (file,) = stored(f"*.entry/{name}")
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    assert read() == read() == b"abc" and read.builds == 2


def test_damage_is_noticed_in_a_copy_that_kept_its_times(monkeypatch):
    read = Reader()
    read()
    shutil.copytree(cache_folder(), "copy")
    monkeypatch.setenv("DATAMOD_CACHE", "copy")
    (file,) = stored("*.entry/0.bin")
    before = file.stat()
    file.write_bytes(b"abd")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read() == b"abc" and read.builds == 2


def test_a_copied_cache_is_not_rebuilt(monkeypatch):
    read = Reader()
    read()
    shutil.copytree(cache_folder(), "copy", copy_function=shutil.copyfile)
    monkeypatch.setenv("DATAMOD_CACHE", "copy")
    assert read() == b"abc" and read.builds == 1
    monkeypatch.delattr("datamod.datasets.cache.entries._crc")  # nor read through again
    assert read() == b"abc"


def test_a_read_only_cache_serves_what_it_has(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    read = Reader()
    read()
    for name in ("open", "mkdir", "utime", "rename"):  # modes would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert read() == b"abc" and read.builds == 1
    with pytest.raises(ConfigError, match=r"Read-only file system.\n.*DATAMOD_CACHE"):
        read(other=1)


def test_free_space_is_checked_first():
    read = Reader()
    with pytest.raises(ConfigError, match=r"needs 1.0 EB, but .* free.\n.*datamod cache clear"):
        cached("test", "data", ["data"], {}, read.build, nbytes=10**18)
    assert read.builds == 0


def test_a_builds_own_error_passes_through():
    with pytest.raises(FileNotFoundError):
        cached("test", "gone", ["gone"], {}, lambda draft: Path("gone").read_bytes())
    assert not stored("*.draft")


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
@pytest.mark.slow
def test_running_out_of_room_is_an_error_with_a_way_out(start):
    limited = start("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))")
    assert "Free some space" in limited.communicate()[1] and limited.returncode == 1
    assert not stored("*.entry") + stored("*.draft")


@pytest.mark.slow
def test_processes_build_once_and_share(start):
    first = start()
    assert first.stdout.readline() == "building\n"
    others = [start(f"import {building.__name__} as b; b._QUIET_WAIT = 0") for _ in range(2)]
    assert all("Waiting for another" in other.stderr.readline() for other in others)
    assert [process.communicate()[0] for process in (first, *others)] == ["700000\n"] * 3


@pytest.mark.slow
def test_a_killed_build_is_done_again_and_its_draft_is_swept(start, capsys):
    for next_build in ({"other": 1}, {}):
        killed = start()
        assert killed.stdout.readline() == "building\n"
        killed.kill()
        killed.wait()
        main([])
        assert "(unfinished)" in capsys.readouterr().out
        assert Reader()(**next_build) == b"abc" and not stored("*.draft")


@pytest.mark.slow
def test_clearing_leaves_a_running_build(start, capsys):
    running = start()
    assert running.stdout.readline() == "building\n"
    Reader()(other=1)
    main([])
    main(["clear"])
    shown = capsys.readouterr().out
    assert "(being built)" in shown and "which is being built" in shown and "1 entry" in shown
    assert running.communicate()[0] == "700000\n"


@pytest.fixture
def locks_that_do_not_hold(monkeypatch):
    """As between machines, on a file system whose locks are local."""
    monkeypatch.setattr(FileLock, "acquire", lambda *args, **kwargs: None)


@pytest.mark.parametrize("other_finishes", [True, False])
def test_builders_that_share_no_lock_leave_a_whole_entry(locks_that_do_not_hold, other_finishes):
    def sevens(build):
        return cached("test", "data", ["data"], {}, build).arrays["a"].tolist() == [7] * 4

    def build(draft):
        draft.append("a", np.full(2, 7))
        with suppress(KeyboardInterrupt):
            assert sevens(build_meanwhile)
        draft.append("a", np.full(2, 7))
        return {}

    def build_meanwhile(draft):
        draft.append("a", np.full(2, 7))
        if not other_finishes:
            raise KeyboardInterrupt
        draft.append("a", np.full(2, 7))
        return {}

    assert sevens(build) and sevens(None) and not stored("*.draft")


def test_another_machines_draft_is_swept_only_when_it_is_old():
    theirs = cache_folder() / f"entries/{'0' * 24}.draft/00000000-999999999-{'0' * 32}"
    theirs.mkdir(parents=True)
    Reader()()
    assert theirs.exists()
    os.utime(theirs, (0, 0))
    Reader()(other=1)
    assert not stored("*.draft")


def test_a_build_that_another_machine_clears_says_so(locks_that_do_not_hold):
    def build(draft):
        draft.save("a", np.zeros(4))
        main(["clear"])
        return {}

    with pytest.raises(ConfigError, match="cleared while data was being cached"):
        cached("test", "data", ["data"], {}, build)
    assert not stored("*.entry")


def test_the_command_lists_and_clears_only_its_own(capsys):
    Reader()(), Reader()(other=1)
    (cache_folder() / "entries/mine").mkdir()
    mine = [cache_folder() / name for name in ("notes.txt", "entries/mine/a", "entries/a.entry")]
    for file in mine:
        file.touch()
    main([])
    header, first, _, total = capsys.readouterr().out.splitlines()
    assert header.split() == ["ID", "KIND", "SIZE", "LAST", "USE", "SOURCE"]
    assert first.split()[1] == "test" and first.endswith(os.path.abspath("data"))
    assert total.startswith("2 entries")
    for wrong in ("..", "", "zz"):
        with pytest.raises(SystemExit):
            main(["clear", first.split()[0], wrong])
    assert len(stored("*.entry/entry.json")) == 2
    main(["clear", first.split()[0]])
    assert len(stored("*.entry/entry.json")) == 1
    main(["clear"])
    main([])
    assert "is empty" in capsys.readouterr().out and all(map(Path.exists, mine))


def test_a_source_cannot_write_to_the_terminal(capsys):
    cached("test", "[red]\x1b[2J", [], {}, Reader().build)
    main([])
    assert r"[red]\x1b[2J" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_does_not_import_torch():
    code = f"import sys, {main.__module__} as c; c.main([]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
