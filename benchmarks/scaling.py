"""How time and memory grow with the work. Each measurement runs in a process of its own."""

import collections
import ctypes
import functools
import gc
import logging
import re
import statistics
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import gymnasium as gym
import h5py
import harness
import numpy as np
import ours
import pyarrow.parquet as pq
import workload as w

import tfrnnpolicy as trp
from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy.data.replay import Replay
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.presets import CORES
from tfrnnpolicy.training.metrics import RunningMeans
from tfrnnpolicy.training.sources.base import UPDATES_PER_CALL, Outcome
from tfrnnpolicy.training.updates import Updater

PYTHON = w.WORKLOADS["python"]


def resident(field: str = "VmRSS") -> float:
    """This process's memory in MB, now or (VmHWM) at its peak. Linux only."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is used again would not show
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def update_costs(cases: list[tuple[trp.Policy, dict]], timer=timeit.default_timer) -> list[dict]:
    """The time and the memory of one compiled BC update on each `(policy, batch)`. They take turns."""
    updates, costs = [], []
    for policy, batch in cases:
        learner = trp.BC(policy)
        learner._get_ready()
        windows = learner._updater.prepared(learner.check_batch(batch), None, None)
        rows = np.tile(np.arange(len(windows["mask"])), (UPDATES_PER_CALL, 1))  # as many as `fit` makes
        updates.append(functools.partial(learner._updater.run_updates, windows, rows))
        updates[-1]()
        before, inputs = reset_peak(), sum(array.nbytes for array in trees.flatten(windows)) / 2**20
        updates[-1]()
        costs.append({"mb": resident("VmHWM") - before + inputs})
    turns = [[timeit.timeit(update, timer=timer, number=1) for update in updates] for _ in range(7)]
    return [
        {**cost, "ms": 1e3 * seconds / UPDATES_PER_CALL} for cost, seconds in zip(costs, np.median(turns, 0))
    ]


def sequences() -> dict:
    """An update on 16 sequences of 128 steps, and of 1,280."""

    def case(core: str, steps: int) -> tuple[trp.Policy, dict]:
        batch = {"observations": np.ones((16, steps, 4), "f"), "actions": np.ones((16, steps), int)}
        return CORES[core](gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)), batch

    return {core: update_costs([case(core, 128), case(core, 1280)]) for core in CORES if core != "none"}


def items() -> dict:
    """An update on lists of 25 items, and of 250, with the pooling encoder."""
    space, cases = gym.spaces.Sequence(gym.spaces.Box(-1, 1, (4,)), stack=True), []
    for count in (25, 250):
        padded = trp.Padded(np.ones((16, 32, count, 4), "f"), np.full((16, 32), count))
        batch = {"observations": padded, "actions": np.ones((16, 32), int)}
        cases.append((trp.LSTMPolicy(space, gym.spaces.Discrete(2)), batch))
    return {"pooling": update_costs(cases)}


class AllAllowed(gym.Wrapper):
    """Both sides of the comparison step this env; only one policy uses its mask."""

    mask = np.ones(2, np.int8)

    def action_masks(self) -> np.ndarray:
        return self.mask


def masks() -> dict:
    """Env steps a second on the reference workload, without and with action masks, in turns."""

    def make() -> gym.Env:
        return AllAllowed(gym.make(w.DISCRETE))

    learners = {
        name: trp.PPO(
            trp.LSTMPolicy.from_env(make, masked_actions=name == "masked", **ours.NETWORK),
            rollout_length=PYTHON.rollout,
            target_kl=None,
            learning_rate=0.0,
        )
        for name in ("plain", "masked")
    }
    rates, steps = collections.defaultdict(list), 8 * PYTHON.envs * PYTHON.rollout
    for _ in range(10):
        for name, learner in learners.items():
            start = time.perf_counter()
            learner.fit(make, steps, batch_size=4, epochs=1, verbose=0)
            rates[name].append(steps / (time.perf_counter() - start))
    return {name: statistics.median(found[1:]) for name, found in rates.items()}


def acting_growth(policy: trp.Policy, observations: Callable[[int], object], most_rows: int) -> list[float]:
    """The MB that the process has gained after each thousand calls to `act`, on batches of random sizes."""
    policy.act(observations(1), policy.initial_state(1))
    idle, readings = resident(), []
    for sizes in np.random.default_rng(0).integers(1, most_rows + 1, (6, 1000)):
        for rows in sizes:
            policy.act(observations(rows), policy.initial_state(rows))
        readings.append(resident() - idle)
    return readings


def acting_on_batches() -> dict:
    """Batches of 1 to 1,000 vectors."""
    policy = trp.LSTMPolicy(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2))
    return {"mb": acting_growth(policy, lambda rows: np.ones((rows, 4), "f"), 1000)}


def acting_on_lists(form: str) -> dict:
    """Batches of 1 to 32 lists of 0 to 200 items, as "plain" lists or "padded" to any width."""
    space, rng = gym.spaces.Sequence(gym.spaces.Box(-1, 1, (4,)), stack=True), np.random.default_rng(1)

    def observations(rows: int) -> object:
        width = rng.integers(1, 201)
        items, lengths = np.ones((rows, width, 4), "f"), rng.integers(0, width + 1, rows)
        if form == "padded":
            return trp.Padded(items, lengths)
        return [row[:length] for row, length in zip(items, lengths)]

    return {"mb": acting_growth(trp.LSTMPolicy(space, gym.spaces.Discrete(2)), observations, 32)}


def long_run() -> dict:
    """Memory in MB, and the number of compiled traces, along 2 million steps of the reference workload."""
    readings = []

    def read(learner: trp.PPO) -> None:
        compiled = [learner._updater.compiled_updates, *learner.policy._acting.steps.values()]
        compiled = [function for function in compiled if hasattr(function, "traces")]
        readings.append((resident(), sum(len(function.traces) for function in compiled)))

    ours.ppo("python", "", 2_000_000 // (PYTHON.envs * PYTHON.rollout), read)
    return {"mb": [mb for mb, _ in readings[::97]], "traces": [readings[0][1], readings[-1][1]]}


def random_logs(steps: int) -> dict:
    rng = np.random.default_rng(0)
    arrays = {"observations": rng.random((steps, 8), "f"), "actions": rng.random((steps, 1), "f")}
    return arrays | {"rewards": rng.random(steps, "f"), "terminals": np.arange(steps) % 256 == 255}


def logs() -> dict:
    """Loading an npz and one epoch of BC, at 1 and 10 million steps, with the update already compiled."""
    results, spaces = {}, {"action_space": gym.spaces.Box(0, 1, (1,))}
    learner = trp.BC(trp.LSTMPolicy(gym.spaces.Box(0, 1, (8,)), spaces["action_space"], units=32))
    with tempfile.TemporaryDirectory() as folder:
        for steps in (20_480, 1_000_000, 10_000_000):
            path, spent = Path(folder) / f"{steps}.npz", collections.defaultdict(list)
            np.savez(path, **random_logs(steps))
            idle, start = reset_peak(), time.perf_counter()
            with ours.timed(Windows, "batch", spent["cut"]), ours.timed(Updater, "prepared", spent["ready"]):
                episodes = trp.Episodes.load(path, **spaces)
                loaded = time.perf_counter()
                learner.fit(episodes, epochs=1, sequence_length=64, batch_size=32, verbose=0)
            end, arrays = time.perf_counter(), path.stat().st_size / 2**20
            results[steps] = {"seconds": end - start, "mb": resident("VmHWM") - idle, "arrays_mb": arrays}
            results[steps]["input_share"] = sum(map(sum, spent.values())) / (end - loaded)
            del episodes
    return {"million": results[1_000_000], "ten_million": results[10_000_000]}


def frame_log(size: int) -> trp.Episodes:
    frames = np.random.default_rng(0).integers(256, size=(6_000 * size, 84, 84, 1), dtype=np.uint8)
    ends = np.arange(len(frames)) % 100 == 99
    return trp.Episodes.from_arrays(frames, ends.astype(int), ends, ends)


def list_log(steps: int, width: int, longest: int = 10_000) -> trp.Episodes:
    """Lists of 3 items with `width` numbers each, but for one of `longest`."""
    items = np.random.default_rng(0).random((3 * steps + longest, width), "f")
    lengths = np.where(np.arange(steps) == 77, longest, 3)
    rows, ends = np.split(items, np.cumsum(lengths))[:-1], np.arange(steps) % 100 == 99
    space = gym.spaces.Sequence(gym.spaces.Box(0, 1, (width,)), stack=True)
    return trp.Episodes.from_arrays(rows, ends.astype(int), ends, ends, observation_space=space)


def save_by_episode(episodes: trp.Episodes, path: Path) -> None:
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes.to_list()):
            for name, array in episode.items():
                file[f"episode_{number}/{name}"] = array


def save_parquet(episodes: trp.Episodes, path: Path) -> None:
    pq.write_table(episodes.to_table(), path, use_dictionary=False)


def loading_cost(episodes: trp.Episodes, save: Callable[[trp.Episodes, Path], None], path: Path) -> dict:
    """Loading, splitting and taking statistics: the least CPU time and the highest peak of three runs."""
    save(episodes, path)
    policy, runs = trp.LSTMPolicy.from_episodes(episodes), []
    for _ in range(3):
        idle, start = reset_peak(), time.process_time()
        policy.adapt(trp.Episodes.load(path).split(0.1)[0])
        runs.append((time.process_time() - start, resident("VmHWM") - idle))
    data = sum(array.nbytes for array in trees.flatten(lists.to_stored(episodes._store.steps))) / 2**20
    return {"cpu_seconds": min(runs)[0], "mb": max(mb for _, mb in runs), "data_mb": data}


def small_steps(count: int) -> trp.Episodes:
    arrays = random_logs(count)
    columns = (arrays[name] for name in ("observations", "actions", "rewards", "terminals"))
    return trp.Episodes.from_arrays(*columns, action_space=gym.spaces.Box(0, 1, (1,)))


def flat_columns(episodes: trp.Episodes) -> dict[str, np.ndarray]:
    names = ("observations", "actions", "rewards", "terminated", "truncated")
    return {name: episodes._store.steps[name] for name in names}


def save_flat(episodes: trp.Episodes, path: Path) -> None:
    with open(path, "wb") as stream:
        np.savez(stream, **flat_columns(episodes))


def save_csv(episodes: trp.Episodes, path: Path) -> None:
    columns = {
        name if array.ndim == 1 else f"{name}_{index}": column
        for name, array in flat_columns(episodes).items()
        for index, column in enumerate(array.reshape(len(array), -1).T)
    }
    np.savetxt(path, np.column_stack([*columns.values()]), "%.6g", ",", header=",".join(columns), comments="")


def mapped_cost(path: Path) -> dict:
    """The most that NumPy and Python allocate while a memory-mapped log is checked, split and trained on."""
    mapped = np.lib.format.open_memmap(path, "w+", np.float32, (200_000, 512))
    np.random.default_rng(0).random(dtype=np.float32, out=mapped)
    ends = np.arange(len(mapped)) % 100 == 99
    learner = trp.BC(trp.LSTMPolicy(gym.spaces.Box(0, 1, (512,)), gym.spaces.Discrete(2), units=16))

    def train(steps: int) -> None:
        log = {"obs": np.load(path, mmap_mode="r"), "action": ends.astype(int), "reward": ends, "done": ends}
        episodes = trp.Episodes.load({name: array[:steps] for name, array in log.items()})
        learner.fit(episodes.split(0.1)[0], epochs=1, batch_size=8, verbose=0)

    train(20_000)  # compiles
    tracemalloc.start()
    train(len(mapped))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"mb": peak / 2**20, "data_mb": mapped.nbytes / 2**20}


def batch_shapes(longest: int) -> list[tuple[int, ...]]:
    """The sequences, time steps and item slots that each call of an epoch of BC is given."""
    episodes, shapes = list_log(20_000, 2, longest), []

    def count(updater: Updater, windows: dict, rows: np.ndarray, meanwhile: object = None) -> Outcome:
        shapes.append(windows["observations"].values.shape[:3])
        return Outcome(RunningMeans({"loss": 1.0}, 1), len(rows), np.ones(rows.shape))

    with mock.patch.object(Updater, "run_updates", count):
        trp.BC(trp.LSTMPolicy.from_episodes(episodes)).fit(episodes, epochs=1, verbose=0)
    return shapes


def large_logs() -> dict:
    """Logs of frames and of lists with one outlier, at one and ten times the size; and training on them."""
    logging.getLogger("tfrnnpolicy").setLevel(logging.ERROR)
    results = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log"
        for size in (1, 10):
            episodes = frame_log(size)
            results["frames_npz"].append(loading_cost(episodes, trp.Episodes.save, path))
            results["frames_hdf5"].append(loading_cost(episodes, save_by_episode, path))
            episodes = list_log(100_000 * size, 32)
            results["lists_npz"].append(loading_cost(episodes, trp.Episodes.save, path))
            results["lists_parquet"].append(loading_cost(episodes, save_parquet, path))
            results["steps_npz"].append(loading_cost(small_steps(300_000 * size), save_flat, path))
            results["steps_csv"].append(loading_cost(small_steps(30_000 * size), save_csv, path))
        mapped = mapped_cost(path)
    return {
        **results,
        "memory_map": mapped,
        "batches": {"usual": batch_shapes(3), "outlier": batch_shapes(10_000)},
    }


def replay() -> dict:
    """R2D2's prioritised sampling beside its updates, with 100,000 and 1,000,000 steps stored, in turns."""
    results, fits, env = {}, {}, "CartPole-v1"
    for name, steps in (("small", 100_000), ("large", 1_000_000)):
        arrays = random_logs(steps)
        episodes = trp.Episodes.from_arrays(
            arrays["observations"][:, :4].copy(), np.arange(steps) % 2, arrays["rewards"], arrays["terminals"]
        )
        example = trees.take(episodes._steps, slice(1))
        idle, alone = reset_peak(), Replay(example, steps, 32, 8, 5)
        alone.add_episodes(episodes._store)
        held = sum(
            x.nbytes
            for x in (*trees.flatten(alone.steps), alone.following, alone.windows, alone.priorities.values)
        )
        results[name] = {"mb": resident() - idle, "held_mb": held / 2**20}
        results[name]["arrays_mb"] = sum(x.nbytes for x in trees.flatten(episodes._steps)) / 2**20
        learner = trp.R2D2(trp.LSTMPolicy.from_env(env), replay_capacity=steps, updates_per_step=1 / 16)
        fits[name] = functools.partial(learner.fit, env, 1024, prefill=episodes, epochs=1, verbose=0, seed=0)
    spent = {name: collections.defaultdict(list) for name in fits}
    for name in [*fits] * 7:
        with (
            ours.timed(Replay, "sample", spent[name]["sample"]),
            ours.timed(Replay, "batch", spent[name]["batch"]),
            ours.timed(Updater, "prepared", spent[name]["ready"]),
            ours.timed(Updater, "run_updates", spent[name]["update"]),
        ):
            fits[name]()
    for name, parts in spent.items():
        each = {part: 1e3 * statistics.median(seconds) / UPDATES_PER_CALL for part, seconds in parts.items()}
        results[name] |= {"update_ms": each.pop("update"), "sampling_ms": sum(each.values())}
    return results


MEASUREMENTS = {
    function.__name__: function
    for function in (
        sequences,
        items,
        masks,
        acting_on_batches,
        acting_on_lists,
        long_run,
        logs,
        large_logs,
        replay,
    )
}

if __name__ == "__main__":
    harness.serve(MEASUREMENTS)
