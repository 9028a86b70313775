"""Versions, replacing an export, and exports that are cut short."""

import errno
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import tfrnnpolicy as trp
from tfrnnpolicy.export import publish, runtime


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")
    }


def test_versions_are_added_and_never_overwritten(cases, tmp_path):
    policy = cases("lstm").policy
    assert policy.export(tmp_path, version=9) == str(tmp_path / "9")
    cases("user").policy.export(tmp_path, version=10)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="never overwritten"):
        policy.export(tmp_path, version=10)
    with pytest.raises(FileExistsError, match="pass `version=`"):
        policy.export(tmp_path)
    with pytest.raises(FileExistsError, match="cannot hold versions"):
        policy.export(tmp_path / "9", version=1)
    assert contents(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == ["10", "9"]
    assert trp.Actor(tmp_path).action_space.n == 4
    assert trp.Actor(tmp_path / "9").action_space.n == 2


def test_of_two_exports_of_one_version_the_second_to_finish_fails(tmp_path):
    with pytest.raises(FileExistsError), publish.published(tmp_path / "1", versioned=True) as slow:
        (slow / "model").write_text("slow")
        with publish.published(tmp_path / "1", versioned=True) as quick:
            (quick / "model").write_text("quick")
    assert (tmp_path / "1/model").read_text() == "quick"


@pytest.mark.parametrize("exchanges", [True, False])
def test_an_export_replaces_an_earlier_one(cases, tmp_path, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    target = shutil.copytree(cases("user").export("onnx"), tmp_path / "export")
    cases("lstm").policy.export(target)
    assert runtime.load(target).format == "tf_saved_model"
    assert not (target / "policy.onnx").exists()
    assert os.listdir(tmp_path) == ["export"]


def test_an_export_deletes_nothing_that_is_not_its_own(cases, tmp_path, monkeypatch):
    case = cases("lstm")
    shutil.copytree(case.export("onnx"), tmp_path / "annotated")
    shutil.copytree(case.export("tf_saved_model"), tmp_path / "extended")
    (tmp_path / "foreign").mkdir()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for file in ("annotated/notes.txt", "extended/assets.extra/mine", "foreign/policy.json", "file"):
        (tmp_path / file).write_text("{}")
    before = contents(tmp_path)
    refusals = {"annotated": "notes.txt", "foreign": "policy.json", "file": "is a file", "empty": "working"}
    for name, message in (refusals | {"extended": "assets.extra/mine"}).items():
        with pytest.raises(FileExistsError, match=message):
            case.policy.export(tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "options", [{"format": "tflite"}, {"version": -1}, {"version": 1.5}, {"version": "a"}]
)
def test_bad_arguments_are_named(cases, tmp_path, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        cases("lstm").policy.export(tmp_path, **options)


@pytest.mark.parametrize("version", [None, 2])
def test_a_full_disk_leaves_the_latest_export_whole(cases, tmp_path, version):
    case, base = cases("lstm"), tmp_path / "export"
    shutil.copytree(case.export("litert"), base / "1" if version else base)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            case.policy.export(base, version=version)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert contents(tmp_path) == before


@pytest.mark.parametrize("versioned", [False, True])
def test_a_killed_export_leaves_the_latest_one_whole(cases, tmp_path, versioned):
    """The child publishes finished exports over and over: converting touches nothing outside the draft."""
    sources = [cases("lstm").export(format) for format in ("tf_saved_model", "litert")]
    whole, base = [contents(source) for source in sources], tmp_path / "export"
    shutil.copytree(sources[0], base / "0" if versioned else base)
    for attempt, delay in enumerate(np.random.default_rng(0).uniform(0, 0.02, 20), 1):
        ready, started = os.pipe()
        child = os.fork()
        if not child:
            try:
                for count in range(1000):
                    target = base / str(1000 * attempt + count) if versioned else base
                    with publish.published(target, versioned=versioned) as draft:
                        shutil.copytree(sources[count % 2], draft, dirs_exist_ok=True)
                    os.write(started, b".")
            finally:
                os._exit(1)
        os.close(started)
        os.read(ready, 1)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(ready)
        assert all(contents(folder) in whole for folder in (base.glob("[0-9]*") if versioned else [base]))
        assert runtime.load(base).state_size == 16
