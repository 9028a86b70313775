"""The invariants hold for any nest of spaces."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CORES, NESTED_GRAPHS, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import Graph, observation_spec, walk

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
BOUNDS = st.sampled_from([(-1, 1), (0.1, 0.7), (-np.inf, np.inf), (2, np.inf), (-np.inf, -3)])
ACTION_LEAVES = st.one_of(
    st.builds(
        lambda ends, shape, dtype: spaces.Box(*ends, shape, dtype),
        BOUNDS,
        SHAPES,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    SHAPES.filter(len).map(spaces.MultiBinary),
    SHAPES.filter(len).map(
        lambda shape: spaces.MultiDiscrete(np.resize([2, 4, 1], shape), start=np.resize([1, -3], shape))
    ),
)
OBSERVATION_LEAVES = ACTION_LEAVES | st.builds(
    spaces.Box, st.just(0), st.just(9), SHAPES, st.sampled_from([np.uint8, np.int64])
)


def groups(parts):
    lists = st.lists(parts, min_size=1, max_size=3)
    return lists.map(spaces.Tuple) | lists.map(lambda found: spaces.Dict(list(zip("zam", found))))


def containers(parts):
    return groups(parts) | st.builds(spaces.Sequence, parts, stack=st.booleans())


class SmallGraph(spaces.Graph):
    def sample(self, mask=None, probability=None):
        return super().sample(num_nodes=int(self.np_random.integers(1, 4)))


def fits_a_plain_graph(space):
    # Such a graph's `sample` forgets where a `Discrete` starts.
    return isinstance(space, spaces.Box) or (isinstance(space, spaces.Discrete) and space.start == 0)


def graphs_and_alternatives(parts):
    alternatives = st.lists(parts, min_size=1, max_size=3).map(spaces.OneOf)
    members = parts if NESTED_GRAPHS else parts.filter(fits_a_plain_graph)
    return st.builds(SmallGraph, members, st.none() | members) | alternatives


def batched(space, samples):
    """As a vector env gives them."""
    return concatenate(space, samples, create_empty_array(space, len(samples)))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(OBSERVATION_LEAVES, containers, max_leaves=4),
    st.recursive(ACTION_LEAVES, groups, max_leaves=3),
    st.sampled_from(list(CORES)),
)
def test_invariants(observation_space, action_space, core):
    check_invariants(observation_space, action_space, core)


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    graphs_and_alternatives(st.recursive(OBSERVATION_LEAVES, containers, max_leaves=2)).flatmap(
        lambda inner: st.just(inner) | containers(st.just(inner)) | graphs_and_alternatives(st.just(inner))
    ),
    groups(ACTION_LEAVES),
    st.sampled_from(list(CORES)),
    st.data(),
)
def test_invariants_with_graphs_alternatives_and_conditions(observation_space, action_space, core, data):
    keys = list(action_space) if isinstance(action_space, spaces.Dict) else range(len(action_space))
    head = trp.heads.Conditional(data.draw(st.permutations(keys)))
    options = {}
    if any(isinstance(node, Graph) for node in walk(observation_spec(observation_space))):
        options = {"message_rounds": 1, "item_attention": data.draw(st.integers(0, 1))}
    check_invariants(observation_space, action_space, core, action_head=head, **options)


def check_invariants(observation_space, action_space, core, **options):
    policy = perturbed(CORES[core](observation_space, action_space, previous_action=True, **options), 0.1)
    interface = policy.network.interface
    observation_space.seed(0)
    action_space.seed(0)
    rows = [[observation_space.sample() for _ in range(2)] for _ in range(2)]
    previous = [[action_space.sample() for _ in range(2)] for _ in range(2)]

    state, decisions = policy.initial_state(2), []
    for time in range(2):
        decision = policy.act(
            batched(observation_space, [row[time] for row in rows]),
            state,
            previous_action=batched(action_space, [row[time] for row in previous]),
            mask=[True, time == 0],
            seed=time,
        )
        assert all(
            action in action_space for action in iterate(batch_space(action_space, 2), decision.action)
        )
        decisions.append(decision[:3])
        state = decision.state
    actions, log_probs, values = trees.stack(decisions, axis=1)

    real = np.array([[True, True], [True, False]])

    def spoil(array):
        return np.where(real.reshape(2, 2, *[1] * (array.ndim - 2)), array, np.nan)

    spoiled = trees.map_tree(spoil, dense.dense(interface.observation, rows, 2))
    for observations in ([rows[0], rows[1][:1]], spoiled):
        distribution, value, final, _ = policy.unroll(
            observations,
            [2, 1],
            previous_action=trees.map_tree(spoil, dense.dense(interface.action, previous, 2)),
        )
        log_prob = distribution.log_prob(actions)
        assert_close((log_prob[real], value[real], final), (log_probs[real], values[real], state), 1e-4)
        assert log_prob.shape == distribution.entropy().shape == (2, 2)
        assert_close(distribution.kl_divergence(distribution), np.zeros((2, 2)))
