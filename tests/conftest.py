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
    """Runs steps as plain graphs, which is cheapest for the few that most tests take.

    Compiling with XLA takes three times as long, and so does acting eagerly for a rollout.
    """
    from tfrnnpolicy._internal.compiled import Compiled
    from tfrnnpolicy.network.acting import Acting

    compile_step, for_rollouts = Compiled.__init__, Acting.for_rollouts

    def without_xla(self, function, mode="auto", *others, **options):
        compile_step(self, function, "graph" if mode == "auto" else mode, *others, **options)

    def never_eagerly(self, choose, mode, rows):
        return for_rollouts(self, choose, "graph" if mode == "eager" else mode, rows)

    Compiled.__init__, Acting.for_rollouts = without_xla, never_eagerly
    return {(Compiled, "__init__"): compile_step, (Acting, "for_rollouts"): for_rollouts}


@pytest.fixture
def xla(_plain_graphs, monkeypatch):
    """Every mode as users get it: for tests of compilation, and for those that make many updates."""
    for (owner, name), method in _plain_graphs.items():
        monkeypatch.setattr(owner, name, method)
