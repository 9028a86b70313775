"""Tiny policies that between them use every core and kind of space, each exported once."""

import functools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from support import CORES, perturbed

from tfrnnpolicy.spaces import conversion, dense

# By the name of a core: observation space, action space, options.
CASES = {
    "lstm": (Box(-5, 5, (2,)), Discrete(2), {}),
    "gru": (
        Dict(
            Camera=Box(0, 255, (10, 10, 3), np.uint8),
            body=Tuple([Box(-1, 1, (2,)), MultiDiscrete([2, 3], start=[1, -1])]),
            action_mask=MultiBinary(12),
            secret=Box(-1, 1, (1,)),
            note=Text(3),
        ),
        Dict(
            gear=Discrete(3, start=-1),
            arm=Tuple([MultiDiscrete([2, 3]), Box(-2, 2, (2,), np.float64)]),
            lamps=MultiBinary(2),
        ),
        {
            "previous_action": True,
            "previous_reward": True,
            "critic_keys": ["secret"],
            "ignore_keys": ["note"],
        },
    ),
    "transformer": (
        Dict(clock=Box(0, 1, (1,)), jobs=Sequence(Dict(size=Box(-1, 1, (2,)), kind=Discrete(3)))),
        Discrete(64),
        {"pointer": "jobs", "masked_actions": True},
    ),
    "linear": (
        Sequence(Sequence(Box(-1, 1, (2,)), stack=True)),
        Box(-np.inf, np.inf, (2,)),
        {"set_pooling": "attention", "shared_memory": False},
    ),
    "user": (Discrete(2000), Discrete(4), {"masked_actions": True, "activation": "gelu"}),
}


class Case:
    """A policy, its exports, and random input for it."""

    def __init__(self, name, folder):
        observation_space, action_space, options = CASES[name]
        self.name, self.folder = name, folder
        self.policy = perturbed(CORES[name](observation_space, action_space, **options), scale=0.2)
        self.interface = self.policy.network.interface
        # As after training. Without statistics, nearly every pixel would be clipped to the same value.
        seen = self.batch(self.members(np.random.default_rng(0), 32)) | {"rewards": np.linspace(-2, 2, 32)}
        self.policy.network.normalizer.update(seen, np.ones(32, bool))
        self.export = functools.cache(lambda format: self.policy.export(folder / format, format))

    def members(self, rng, count):
        """Steps as one env gives them: each an observation, and the keywords that go with it."""
        interface = self.interface
        for space in (interface.observation_space, interface.action_space):
            space.seed(int(rng.integers(2**31)))
        steps = []
        while len(steps) < count:
            observation, extra = interface.observation_space.sample(), {}
            if interface.pointer:
                if not observation["jobs"]:
                    continue
                extra["action_mask"] = rng.random(len(observation["jobs"])) < 0.6
                extra["action_mask"][rng.integers(len(observation["jobs"]))] = True
            elif interface.mask_in_observation:
                observation["action_mask"] |= np.array([0, 1, 0, 0, 1, 0, 0, 1, 1, 0, 0, 1], np.int8)
            elif interface.masked:
                extra["action_mask"] = (rng.random(4) < 0.5) | (np.arange(4) == rng.integers(4))
            elif isinstance(interface.observation_space, Sequence):
                lists = observation[: rng.integers(4)]
                observation = tuple(items[: rng.integers(4)] for items in lists)
            if interface.previous_action:
                extra |= {"previous_action": interface.action_space.sample(), "previous_reward": rng.normal()}
            steps.append((observation, extra))
        return steps

    def batch(self, steps):
        """Those steps as the rows of dense inputs, with NaN in every unused slot of a list."""
        given = {key: [extra[key] for _, extra in steps] for key in steps[0][1]}
        inputs = conversion.to_dense(
            self.interface, {"observations": [step[0] for step in steps], **given}, 1
        )
        real = np.ones(len(steps), bool)
        for leaf, array, counted in dense.real_leaves(
            self.interface.observation, inputs["observations"], real
        ):
            if not counted.all():
                array[~counted] = -7 if leaf.discrete else np.nan
        return inputs

    def act(self, inputs, state, **options):
        """The live policy's decision on dense inputs."""
        keywords = {key: value for key, value in inputs.items() if key != "observations"}
        return self.policy.act(inputs["observations"], state, **keywords, **options)


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Maps the name of a core to its `Case`."""
    return functools.cache(lambda name: Case(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=list(CASES))
def case(request, cases):
    return cases(request.param)


@pytest.fixture(params=["tf_saved_model", "litert", "onnx"])
def format(request):
    return request.param
