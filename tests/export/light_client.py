"""A server that has only NumPy, Gymnasium and one runtime. It plays the jobs in a pickle with `Actor`."""

import pickle
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

file, runtime = Path(sys.argv[1]), sys.argv[2]
INSTALLED = {"tfrnnpolicy", "numpy", "gymnasium", "cloudpickle", "farama_notifications", "typing_extensions"}
for module in packages_distributions().keys() - INSTALLED - {runtime} - sys.modules.keys():
    sys.modules[module] = None  # it is not found now, and importing it raises

import tfrnnpolicy as trp  # noqa: E402


def play(folder, steps):
    actor = trp.Actor(folder)
    actions = [actor(observation, **extra) for observation, extra in steps]
    batch = {name: [value] * 2 for name, value in steps[0][1].items()}
    return actions, actor.act([steps[0][0]] * 2, actor.initial_state(2), **batch).action


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


jobs, others = pickle.loads(file.read_bytes())
errors = {name: error_of(getattr, trp, name) for name in [*trp.__all__, "nothing"]}
errors |= {format: error_of(trp.Actor, folder) for format, folder in others.items()}
file.write_bytes(pickle.dumps(({name: play(*job) for name, job in jobs.items()}, errors)))
