"""Settings that make the suite quicker."""

import gc
import os

import pytest

# Two test processes share two cores, and idle threads would spin on the other's.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most compiled functions run only a few times here, so optimising their code costs more than it saves.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=1 {os.environ.get('XLA_FLAGS', '')}"
# Tracing makes many objects that live on, and the collector would walk over them again and again.
gc.set_threshold(100_000, 20, 100)


def pytest_configure(config):
    import tfrnnpolicy  # after the settings above

    tfrnnpolicy.cache_compilations(config.rootpath / "build" / "compilations")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _plain_graphs():
    """XLA takes three times as long to compile a step as most tests take to run it as a plain graph."""
    from tfrnnpolicy._internal.compiled import Compiled

    default = Compiled.__init__

    def without_xla(self, function, mode="auto", *others, **options):
        default(self, function, "graph" if mode == "auto" else mode, *others, **options)

    Compiled.__init__ = without_xla
    return default


@pytest.fixture
def xla(_plain_graphs, monkeypatch):
    """The default that users get: for tests of compilation, and for those that make many updates."""
    monkeypatch.setattr("tfrnnpolicy._internal.compiled.Compiled.__init__", _plain_graphs)
