"""Graphs, alternatives and conditional actions on their whole way: envs, learners, files and exports."""

import functools
import itertools

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from kit import learner_for
from support import CORES, NESTED_GRAPHS, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees
from tfrnnpolicy.export import runtime
from tfrnnpolicy.logs.formats.in_memory import FINAL
from tfrnnpolicy.spaces.probes import random_inputs

BOX = spaces.Box(-1, 1, (2,))
SHAPES = {"verb": (2,), "unit": (2, 3), "target": (3, 4)}


class Game(gym.Env):
    """Shows random members of its space, and fails on an illegal action. `place` is that of the mask."""

    action_space = spaces.Dict(
        force=BOX, target=spaces.Discrete(4), unit=spaces.Discrete(3), verb=spaces.Discrete(2, start=1)
    )

    def __init__(self, place="info"):
        self.place = place
        self.others = spaces.Dict(
            units=spaces.Sequence(BOX, stack=True),
            map=spaces.Graph(BOX, spaces.Discrete(2)),
            news=spaces.OneOf([BOX, spaces.Discrete(3)]),
        )
        tables = spaces.Dict({key: spaces.MultiBinary(shape) for key, shape in SHAPES.items()})
        self.observation_space = (
            self.others if place == "info" else spaces.Dict({**self.others, place: tables})
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.others.seed(int(self.np_random.integers(10**6)))
        self.left = self.np_random.integers(2, 5)
        return self.observe()

    def step(self, action):
        verb, unit, target = action["verb"] - 1, action["unit"], action["target"]
        assert action in self.action_space and unit < self.units and target < self.nodes
        assert self.mask["verb"][verb] and self.mask["unit"][verb, unit] and self.mask["target"][unit, target]
        self.left -= 1
        observation, info = self.observe()
        return observation, float(unit == target), False, not self.left, info

    def observe(self):
        rng = self.np_random
        self.units, self.nodes = int(rng.integers(1, 4)), int(rng.integers(1, 5))
        self.mask = {key: rng.integers(2, size=shape, dtype="int8") for key, shape in SHAPES.items()}
        for key, count in (("verb", 2), ("unit", self.units), ("target", self.nodes)):
            self.mask[key][..., rng.integers(count)] = 1
        self.mask["target"][~self.mask["unit"].any(0)] = 0
        observation = {
            "units": rng.uniform(-1, 1, (self.units, 2)).astype("float32"),
            "map": self.others["map"].sample(num_nodes=self.nodes, num_edges=int(rng.integers(4))),
            "news": self.others["news"].sample(),
        }
        if self.place == "info":
            return observation, {"action_mask": self.mask}
        return {**observation, self.place: self.mask}, {}


SPACES = {"observation_space": Game().observation_space, "action_space": Game.action_space}


def options(**others):
    head = trp.heads.Conditional(["verb", "unit", "target", "force"], {"unit": "units", "target": "map"})
    return {"action_head": head, "message_rounds": 1, **others}


def build(core="gru", **others):
    told = {"masked_actions": True, "mask_shapes": SHAPES}
    return perturbed(CORES[core](Game().observation_space, Game.action_space, **options(**told, **others)))


def log_probs(policy, episodes):
    episode = trees.map_tree(lambda array: array[None], episodes.to_list()[0] | {FINAL: None})
    outputs = policy.unroll(episode["observations"], action_mask=episode["action_mask"])
    return outputs.distribution.log_prob(episode["actions"])


@pytest.fixture(scope="module")
def policy():
    return build(item_attention=1)


@pytest.mark.parametrize(
    "core", [pytest.param(core, marks=[pytest.mark.slow] * (core != "gru")) for core in CORES]
)
def test_ppo_scores_what_it_played_and_bc_learns(core):
    policy = build(core)
    learner = learner_for("PPO", policy, rollout_length=4, learning_rate=0.0)
    logs = learner.fit(Game, 8, num_envs=2, sequence_length=4, batch_size=2, verbose=0, seed=0).history
    assert abs(logs["kl"][-1]) < 1e-6 and np.isfinite(logs["entropy"][-1]) and logs["barrier"][-1] > 0
    episodes = trp.Episodes.from_list([logged_by_hand()], **SPACES)
    losses = learner_for("BC", policy, learning_rate=3e-3).fit(episodes, epochs=2, verbose=0, seed=0)
    assert losses.history["loss"][1] < losses.history["loss"][0]


def test_episodes_and_the_policy_come_back_from_their_files(policy, tmp_path):
    episodes = trp.record(policy, Game, 4, seed=0, greedy=False, num_envs=2)
    expected = log_probs(policy, episodes)
    episodes.save(tmp_path / "games.npz")
    copies = [
        trp.Episodes.load(tmp_path / "games.npz"),
        trp.Episodes.from_list(episodes.to_list(), **SPACES),
        trp.Episodes.load(episodes.to_table(), **SPACES),
    ]
    for copy in copies:
        assert copy.observation_space == Game().observation_space
        assert copy.to_list()[0]["action_mask"]["target"].shape[1:] == (3, 4)
        assert_close(log_probs(policy, copy), expected)
    assert trp.Policy.from_episodes(copies[0], **options(units=4)).network.interface.mask_size == 20
    policy.save(tmp_path / "policy.keras")
    assert_close(log_probs(keras.saving.load_model(tmp_path / "policy.keras"), episodes), expected)


def logged_by_hand(steps=6):
    env, rows = Game(), []
    observation, info = env.reset(seed=0)
    for _ in range(steps):
        verb = env.mask["verb"].argmax()
        unit = env.mask["unit"][verb].argmax()
        action = {
            "verb": verb + 1,
            "unit": unit,
            "target": env.mask["target"][unit].argmax(),
            "force": [0.1, 0],
        }
        rows.append((observation, action, 0.0, info["action_mask"]))
        observation, info = env.observe()
    columns = zip(("observations", "actions", "rewards", "action_mask"), map(list, zip(*rows)))
    return {**dict(columns), "terminated": np.arange(steps) == steps - 1}


def test_a_log_of_members_is_read_and_its_faults_are_named(policy):
    log = logged_by_hand()
    assert np.isfinite(log_probs(policy, trp.Episodes.from_list([log], **SPACES))).all()

    action, mask = log["actions"][4], log["action_mask"][4]
    mask["target"][action["unit"]] = 0
    with pytest.raises(ValueError, match=r"episode 0, step 4.* allows 'unit' \d, and then no 'target'"):
        policy.adapt(trp.Episodes.from_list([log], **SPACES))
    mask["target"][action["unit"]] = 1
    mask["verb"][:], mask["unit"][:] = np.arange(2) != action["verb"] - 1, mask["unit"][action["verb"] - 1]
    with pytest.raises(ValueError, match="`action/verb` is . at episode 0, step 4.*forbids"):
        policy.adapt(trp.Episodes.from_list([log], **SPACES))
    graph = log["observations"][2]["map"]
    log["observations"][2]["map"] = graph._replace(edges=np.array([0]), edge_links=np.array([[0, 8]]))
    with pytest.raises(ValueError, match=r"`observation/map` has the edge \[0, 8\] at .*2, to a node"):
        trp.Episodes.from_list([log], **SPACES)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Graph(BOX, None),
        spaces.Graph(spaces.Dict(place=BOX, kind=spaces.Discrete(2)) if NESTED_GRAPHS else BOX, BOX),
        spaces.OneOf([BOX, spaces.Discrete(3)]),
        spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)]),
    ],
)
def test_a_whole_observation_comes_back_from_a_list_of_members(space):
    space.seed(0)
    members = [space.sample() for _ in range(6)]
    logs = [
        {"observations": [first], "actions": [1], "rewards": [0], "truncated": [True], FINAL: final}
        for first, final in itertools.pairwise(members)
    ]
    episodes = trp.Episodes.from_list(logs, observation_space=space)
    for copy in (episodes, trp.Episodes.from_list(episodes.to_list(), observation_space=space)):
        for episode, final in zip(copy.to_list(), members[1:], strict=True):
            np.testing.assert_equal(episode[FINAL], final)


@pytest.mark.parametrize("place", ["info", "action_mask", "legal"])
def test_tables_are_found_wherever_an_env_puts_them(place):
    make = functools.partial(Game, place)
    named = {"mask_key": place} if place == "legal" else {}
    envs = gym.vector.SyncVectorEnv([make] * 2)
    policy = trp.Policy.from_env(envs, **options(units=4, message_rounds=0, **named))
    episodes = trp.record(policy, envs, 3, seed=0, greedy=False)
    assert episodes.to_list()[0]["action_mask"]["unit"].shape[1:] == (2, 3)
    policy.adapt(episodes)
    assert policy.padding_observation in policy.observation_space


@pytest.mark.slow
def test_an_asynchronous_env_is_sent_only_legal_actions():
    envs = gym.vector.AsyncVectorEnv([Game] * 2, shared_memory=False, context="fork")
    try:
        policy = trp.Policy.from_env(envs, **options(units=4))
        assert len(trp.evaluate(policy, envs, 4, seed=3).returns) == 4
    finally:
        envs.close()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tf_saved_model", "litert", "onnx"])
def test_an_export_plays_like_the_policy_and_flags_bad_rows(policy, format, tmp_path):
    path = policy.export(tmp_path / "export", format)
    ours, theirs = (trp.record(one, Game, 3, seed=0, num_envs=3).to_list() for one in (policy, path))
    for number in range(3):
        assert_close(theirs[number]["actions"], ours[number]["actions"], 1e-4)

    runner = runtime.load(path)
    inputs = random_inputs(runner.interface, np.random.default_rng(0), 6, 3)
    inputs["state"] = np.zeros((6, runner.state_size), "float32")
    graph, news, mask = inputs["observations"]["map"], inputs["observations"]["news"], inputs["action_mask"]
    graph["edges"].lengths[:] = graph["edge_links"].lengths[:] = 1
    graph["edge_links"].values[1, 0, 1] = graph["nodes"].lengths[1]
    mask[2, :4] = False  # no target for the first unit
    mask[3, 4:12] = mask[3, [13, 14, 16, 17]] = False  # nor for the others, but those are forbidden
    news["index"][4:], news["0"][4:] = [0, 1], np.nan
    assert runner.run(inputs)["valid"].tolist() == [True, False, False, True, False, True]

    observation, info = Game().reset(seed=0)
    info["action_mask"]["target"][:] = 0
    with pytest.raises(ValueError, match=r"allows 'unit' \d, and then no 'target'"):
        trp.Actor(path)(observation, **info)


@pytest.mark.parametrize("learner", [trp.SAC, trp.R2D2, trp.IQL])
def test_a_learner_that_values_each_part_by_itself_refuses_the_head(policy, learner):
    with pytest.raises(ValueError, match=f"{learner.__name__}.*`Conditional`"):
        learner(policy)


def test_marwil_and_stock_keras_take_the_head():
    action = spaces.Dict(first=spaces.Discrete(2), second=spaces.Discrete(2))
    policy = trp.Policy(BOX, action, action_head=trp.heads.Conditional(["first", "second"]), units=8, seed=0)
    # Only a head that hears the first choice can tell the second.
    x, coins = np.zeros((8, 4, 2), "float32"), np.arange(32).reshape(8, 4) % 2
    y = {"first": coins, "second": 1 - coins}
    policy.compile(
        keras.optimizers.Adam(0.1), metrics={"second": "sparse_categorical_accuracy"}, jit_compile=False
    )
    logs = policy.fit(x, y, epochs=15, verbose=0).history
    assert logs["loss"][-1] < np.log(2) + 0.05
    assert [values[-1] for name, values in logs.items() if "accuracy" in name] == [1]
    spaces_of = {"observation_space": BOX, "action_space": action}
    episodes = trp.Episodes.from_arrays(x, y, coins, seq_lens=[4] * 8, **spaces_of)
    assert learner_for("MARWIL", policy).fit(episodes, epochs=1, verbose=0).history["policy_loss"][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SAC", "R2D2", "IQL", "MARWIL"])
def test_the_other_learners_point_at_nodes(name):
    space = spaces.Dict(map=spaces.Graph(BOX, None), news=spaces.OneOf([BOX, spaces.Discrete(3)]))
    space.seed(0)
    log = {"observations": [space.sample() for _ in range(6)], "actions": np.arange(6), "rewards": np.ones(6)}
    episodes = trp.Episodes.from_list(
        [log | {"terminated": np.arange(6) == 5}], observation_space=space, action_space=spaces.Discrete(10)
    )
    policy = trp.Policy.from_episodes(episodes, pointer="map", units=4, message_rounds=1, seed=0)
    rounds = policy.network.actor.list_encoders[0].rounds[0]
    before = rounds.update.kernel.numpy()
    learner = getattr(trp, name)(policy)
    learner.compile(learner.optimizer, run_eagerly=True)
    logs = learner.fit(episodes, epochs=1, steps_per_epoch=2, verbose=0, seed=0).history
    assert np.isfinite(logs["loss"]).all() and (rounds.update.kernel.numpy() != before).any()
