"""Every kind of env, and every autoreset mode, gives the same records."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tfrnnpolicy.envs import Dispatch
from tfrnnpolicy.envs.checked import CheckedEnvs
from tfrnnpolicy.envs.opening import open_envs
from tfrnnpolicy.spaces.interface import Interface

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Counter(gym.Env):
    """Observes 0, 1, ... and pays 2 a step. With a `source` of masks, only `count % 2` is legal."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ends=(True, False), source=None, fault=None, reuses=True):
        self.length, self.ends, self.source, self.fault = length, ends, source, fault
        self.reuses = reuses
        self.buffer, self.observation_space = np.zeros(1, "float32"), spaces.Box(0, 9, (1,))
        if source == "observation":
            self.observation_space = spaces.Dict(
                count=self.observation_space, action_mask=spaces.MultiBinary(2)
            )
        if source == "method":
            self.action_masks = self.allowed

    def allowed(self):
        return ((np.arange(2) == self.count % 2) & (self.count < self.length)).astype(np.int8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe()

    def step(self, action):
        assert not self.source or self.allowed()[action]
        self.count += 1
        observation, info = self.observe()
        ends = self.ends if self.count == self.length else (False, False)
        result = {"observation": observation, "reward": 2.0, "info": info}
        if self.fault and self.count == 2:
            result |= self.fault()
        return result["observation"], result["reward"], *ends, result["info"]

    def observe(self):
        self.buffer = self.buffer if self.reuses else self.buffer.copy()
        self.buffer[0] = self.count
        if self.source == "observation":
            return {"count": self.buffer, "action_mask": self.allowed()}, {}
        return self.buffer, {"action_mask": self.allowed()} if self.source == "info" else {}


KINDS = {"list": None}
for mode in AutoresetMode:
    KINDS[f"sync {mode.value}"] = functools.partial(SyncVectorEnv, autoreset_mode=mode)
    KINDS[f"async {mode.value}"] = functools.partial(AsyncVectorEnv, autoreset_mode=mode)
KINDS["sync uncopied"] = functools.partial(SyncVectorEnv, autoreset_mode=AutoresetMode.DISABLED, copy=False)
KINDS["async unshared"] = functools.partial(AsyncVectorEnv, shared_memory=False)
IN_PROCESS = [kind for kind in KINDS if not kind.startswith("async")]


@contextlib.contextmanager
def stepping(kind, *options, masked=False):
    # In same-step mode Gymnasium itself loses a final observation whose buffer the env reuses.
    makers = [functools.partial(Counter, reuses="SameStep" not in kind, **one) for one in options]
    remaining = iter(makers)
    env = KINDS[kind](makers) if KINDS[kind] else lambda: next(remaining)()
    backend = open_envs(env, len(makers), 1)
    with contextlib.closing(env if KINDS[kind] else backend):
        yield CheckedEnvs(backend, Interface(backend.observation_space, backend.action_space, masked), 0)


def run(envs, steps):
    """Each env's real steps: (count, is_first, terminated, truncated, final count)."""

    def counts(inputs):
        observations = inputs["observations"]
        return (observations["count"] if isinstance(observations, dict) else observations)[:, 0]

    rows = [[] for _ in range(envs.num_envs)]
    for _ in range(steps):
        record = envs.step(envs.inputs.get("action_mask", np.ones((envs.num_envs, 2))).argmax(-1))
        ended = record["terminated"] | record["truncated"]
        final = np.where(ended, counts(envs.final_inputs(ended)) if ended.any() else -1, -1)
        columns = counts(record), record["is_first"], record["terminated"], record["truncated"], final
        for row in np.flatnonzero(record["mask"]):
            rows[row].append(tuple(int(column[row]) for column in columns))
            assert record["rewards"][row] == 2
            assert record["is_first"][row] or record["previous_reward"][row] == 2
    return rows


def episode(length, terminated):
    return [(n, n == 0, 0, 0, -1) for n in range(length - 1)] + [
        (length - 1, 0, terminated, not terminated, length)
    ]


@pytest.mark.parametrize("source", [None, "observation", "info", "method"])
@pytest.mark.parametrize("kind", KINDS)
def test_episodes_are_the_same_in_every_mode(kind, source):
    options = [{"length": 3, "ends": (True, True)}, {"length": 4, "ends": (False, True)}]
    with stepping(kind, *({**one, "source": source} for one in options), masked=bool(source)) as envs:
        first, second = run(envs, 10)
    assert envs.batch.mask_source == source
    assert (first[:6], second[:8]) == (2 * episode(3, True), 2 * episode(4, False))
    assert {episode[:3] for episode in envs.finished} == {(0, 6.0, 3), (1, 8.0, 4)}


@pytest.mark.parametrize("source", [None, "info"])
@pytest.mark.parametrize("kind", ["async unshared", "async NextStep", "sync NextStep"])
def test_a_pending_autoreset_does_not_outlive_a_restart(kind, source):
    with stepping(kind, {"source": source}, {"source": source, "length": 5}, masked=bool(source)) as envs:
        run(envs, 3)
        again = CheckedEnvs(open_envs(envs.batch.env, None, 1), envs.interface, 0)
        assert run(again, 3) == [episode(3, True), episode(5, True)[:3]]


@pytest.mark.parametrize("env", ["CartPole-v1", gym.make_vec("CartPole-v1", 3)], ids=["id", "native"])
def test_cartpole_is_seeded_and_counted(env):
    def play(seed):
        backend = open_envs(env, 3, 1)
        envs = CheckedEnvs(backend, Interface(backend.observation_space, backend.action_space), seed)
        records = [envs.step(np.ones(3, "int32")) for _ in range(40)]
        assert len(envs.finished) >= 9 and all(total == length >= 8 for _, total, length, _ in envs.finished)
        for record in records:
            assert (np.abs(record["observations"][record["is_first"] & record["mask"]]) <= 0.05).all()
        return [record["observations"].tolist() for record in records]

    assert play(0) == play(0) != play(1)


def test_a_pointer_policy_steps_envs_with_longer_lists():
    interface = Interface(Dispatch().observation_space, Dispatch().action_space, True, pointer="jobs")
    for env in (lambda: Dispatch(16), SyncVectorEnv([lambda: Dispatch(16)] * 2)):
        envs = CheckedEnvs(open_envs(env, 2, 1), interface, 0)
        for _ in range(8):
            record = envs.step(envs.inputs["action_mask"].argmax(-1))
        assert record["action_mask"].shape == (2, 16) and len(envs.finished) == 2


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"observation": np.float32([np.nan])}, "`observation` holds nan at env 1, step 2"),
        ({"reward": np.nan}, "`reward` holds nan at env 1, step 2"),
        ({"info": {}}, "`action_mask` is missing at env 1, step 2"),
        ({"info": {"action_mask": np.zeros(2, np.int8)}}, "allows no action at env 1, step 2"),
    ],
)
def test_bad_values_name_the_env_and_step(kind, fault, message):
    options = {"source": "info"}, {"source": "info", "fault": lambda: fault}
    with stepping(kind, *options, masked=True) as envs, pytest.raises(ValueError, match=message):
        run(envs, 2)


@pytest.mark.parametrize(
    "fault",
    [
        {"observation": np.zeros(2)},
        {"info": {"action_mask": np.ones(3)}},
        {"reward": None},
        {"reward": [1, 2]},
    ],
)
def test_misshapen_values_name_the_env_and_step(fault):
    options = {"source": "info"}, {"source": "info", "fault": lambda: fault}
    refusal = pytest.raises((ValueError, TypeError), match="env 1, step 2")
    with stepping("list", *options, masked=True) as envs, refusal:
        run(envs, 2)


@pytest.mark.parametrize("kind", ["list", "sync SameStep", "async NextStep"])
def test_an_envs_own_exception_passes_through(kind):
    with stepping(kind, {}, {"fault": lambda: 1 / 0}) as envs, pytest.raises(ZeroDivisionError) as caught:
        run(envs, 2)
    assert kind.startswith("async") or caught.traceback[-1].name == "<lambda>"


@pytest.mark.parametrize("kind", ["list", "sync NextStep"])
@pytest.mark.parametrize("sources", [("info", None), (None, "info"), ("method", None), (None, "method")])
def test_a_mask_that_one_env_never_gives(kind, sources):
    message = f"missing at env {sources.index(None)}, step 0"
    with (
        pytest.raises(ValueError, match=message),
        stepping(kind, *({"source": s} for s in sources), masked=True),
    ):
        pass


@pytest.mark.parametrize(
    ("env", "num_envs", "masked", "message"),
    [
        ("CartPole-v1", 1, False, "does not fit the policy"),
        (Counter, 1, True, "gives no mask"),
        (Counter(), 2, False, "`num_envs` is 2"),
        (Counter, 0, False, "`num_envs`"),
        (lambda env=Counter(): env, 2, False, "same env twice"),  # noqa: B008
        (lambda: 3, 1, False, "expected one `gymnasium.Env`"),
        (3, 1, False, "`env`"),
    ],
)
def test_envs_that_do_not_fit(env, num_envs, masked, message):
    interface = Interface(Counter().observation_space, Counter.action_space, masked)
    with pytest.raises((ValueError, TypeError), match=message):
        CheckedEnvs(open_envs(env, num_envs, 1), interface, 0)
