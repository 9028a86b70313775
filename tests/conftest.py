"""Settings that make the suite quicker, and change no result."""

import gc
import os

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
