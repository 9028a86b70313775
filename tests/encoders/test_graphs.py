"""Graph and OneOf observations, and attention among the items of a list."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from support import CORES, NESTED_GRAPHS, assert_close, perturbed

import tfrnnpolicy as trp

BOX, SIX = spaces.Box(-9, 9, (2,)), spaces.Discrete(6)
GRAPH = spaces.Graph(BOX, spaces.Discrete(3))
ONE_OF = spaces.OneOf([BOX, spaces.Sequence(BOX), spaces.Discrete(3)])


def graph(nodes=6, edges=9, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(nodes, 2)).astype("float32")
    return GraphInstance(features, rng.integers(3, size=edges), rng.integers(nodes, size=(edges, 2)))


def outputs(policy, observations):
    """The probabilities `[B, n]` and the values `[B]` of one step."""
    distribution, value, *_ = policy.unroll([[one] for one in observations])
    return distribution.probs_parameter().numpy()[:, 0], value.numpy()[:, 0]


@pytest.fixture(scope="module")
def pointing():
    return perturbed(CORES["gru"](GRAPH, SIX, pointer="", item_attention=1), 0.15)


def test_renumbering_nodes_and_edges_changes_nothing(pointing):
    original, rng = graph(), np.random.default_rng(1)
    nodes, edges = rng.permutation(6), rng.permutation(9)
    links = nodes.argsort()[original.edge_links][edges]
    renumbered = GraphInstance(original.nodes[nodes], original.edges[edges], links)
    changed = [
        renumbered._replace(edge_links=original.edge_links),
        original._replace(edge_links=original.edge_links[:, ::-1]),
        original._replace(edges=2 - original.edges),
    ]
    probs, values = outputs(pointing, [original, renumbered, *changed])
    assert_close((probs[1, :6], values[1]), (probs[0, nodes], values[0]))
    assert (np.abs(values[2:] - values[0]) > 1e-3).all()


def test_a_graph_does_not_hear_of_other_rows_or_of_padding(pointing):
    alone = GraphInstance(graph(2).nodes, None, None)
    probs, values = outputs(pointing, [graph(), graph(20, 70), alone])
    for row, one in ((0, graph()), (2, alone)):
        own_probs, own_value = outputs(pointing, [one])
        assert_close((probs[row, :4], values[row]), (own_probs[0, :4], own_value[0]))

    def padded(array, filler):
        return trp.Padded(np.concatenate([array, np.full_like(array, filler)])[None, None], [[len(array)]])

    spoiled = {key: padded(part, np.nan if key == "nodes" else -7) for key, part in graph()._asdict().items()}
    with tf.GradientTape() as tape:
        value = pointing.unroll(spoiled).value
    assert_close(value[0, 0], values[0])
    gradients = [g for g in tape.gradient(value, pointing.trainable_variables) if g is not None]
    assert all(np.isfinite(tf.convert_to_tensor(gradient)).all() for gradient in gradients)


@pytest.mark.parametrize("rounds", [0, 2])
def test_a_node_hears_from_as_many_edges_away_as_there_are_rounds(rounds):
    """With one feature vector for the whole graph held fixed, a pointer's logits are the nodes' own."""
    whole = keras.layers.Lambda(lambda graph: tf.ones_like(graph["nodes"].values[:, 0]))
    space = spaces.Dict(net=spaces.Graph(BOX, None))
    policy = trp.Policy(space, SIX, pointer="net", message_rounds=rounds, encoder={"net": whole}, seed=0)
    path = GraphInstance(graph().nodes, None, np.array([[0, 1], [2, 1], [2, 3], [3, 4], [5, 4]]))
    moved = path._replace(nodes=path.nodes + np.eye(6, 1))
    logits = perturbed(policy, 0.1).unroll([[{"net": path}], [{"net": moved}]]).distribution.logits[:, 0, :6]
    assert (np.abs(logits[0] - logits[1]) > 1e-5).tolist() == [node <= rounds for node in range(6)]


@pytest.mark.skipif(not NESTED_GRAPHS, reason="needs Gymnasium 1.4")
def test_own_layers_and_ignored_keys_reach_into_the_nodes():
    space = spaces.Graph(spaces.Dict(x=BOX, label=spaces.Text(3)), BOX)
    silent = keras.layers.Lambda(lambda edges: 0 * edges)
    policy = trp.Policy(space, SIX, units=8, encoder={"edges": silent}, ignore_keys=["nodes/label"], seed=0)
    nodes, links = {"x": graph().nodes}, graph().edge_links
    graphs = [GraphInstance(nodes, np.full((9, 2), size), links) for size in (0.0, 5.0)]
    values = outputs(policy, graphs)[1]
    assert_close(values[0], values[1])
    with pytest.raises(ValueError, match="`encoder` names 'edge_links'"):
        trp.Policy(GRAPH, SIX, encoder={"edge_links": silent})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"edge_links": [[0, 1], [2, 6]]},
            r"the edge \[2, 6\] at row 1, step 0, to a node that does not exist",
        ),
        ({"edge_links": [[-1, 1], [2, 3]]}, r"the edge \[-1, 1\] at row 1"),
        ({"edge_links": [[0.5, 1], [2, 3]]}, "`observation/edge_links` holds a value that is not a whole"),
        ({"edge_links": [[0, 1, 2], [2, 3, 4]]}, "`observation/edge_links` has shape"),
        ({"edges": [1]}, "1 `edges` and 2 `edge_links` at row 1"),
    ],
)
def test_bad_edges_are_named(pointing, change, message):
    bad = graph(edges=2)._replace(**change)
    with pytest.raises(ValueError, match=message):
        outputs(pointing, [graph(12), bad])


def test_a_graph_without_its_batch_axis_or_with_unknown_features_is_refused():
    policy = trp.Policy(spaces.Graph(BOX, None), SIX, units=4)
    with pytest.raises(ValueError, match="one Graph.* in each row"):
        policy.act(graph(), policy.initial_state(1))
    with pytest.raises(ValueError, match="no `edge_space`"):
        outputs(policy, [graph()])


def test_only_the_held_alternative_counts():
    policy = perturbed(CORES["gru"](ONE_OF, SIX))
    members = [(0, np.ones(2)), (1, (np.ones(2),)), (2, 1)]
    values = outputs(policy, members)[1]
    assert np.abs(np.diff(np.sort(values))).min() > 1e-3
    dense = {
        "index": [[0], [1], [2]],
        "0": [[[1, 1]], [[np.nan] * 2], [[np.inf] * 2]],
        "1": trp.Padded(np.array([np.nan, 1, np.nan]).repeat(2).reshape(3, 1, 1, 2), [[9], [1], [-1]]),
        "2": [[77], [-5], [1]],
    }
    with tf.GradientTape() as tape:
        value = policy.unroll(dense).value
    assert_close(value[:, 0], values)
    gradients = [g for g in tape.gradient(value, policy.trainable_variables) if g is not None]
    assert all(np.isfinite(gradient).all() for gradient in gradients)

    policy.adapt([(0, [3.0, 4.0]), (0, [5.0, 8.0]), (2, 0), (2, 0)])
    assert_close(policy.network.normalizer.moments[0].mean, np.array([4.0, 6.0]))
    with pytest.raises(ValueError, match="`observation/index` holds 3"):
        outputs(policy, [(3, 0)])


@pytest.mark.parametrize("layers", [0, 1])
def test_items_hear_of_each_other_only_with_attention(layers):
    whole = keras.layers.Lambda(lambda items: tf.ones_like(items.values[:, 0]))
    space = spaces.Dict(jobs=spaces.Sequence(BOX, stack=True))
    policy = trp.Policy(space, SIX, pointer="jobs", item_attention=layers, encoder={"jobs": whole}, seed=0)
    jobs = graph().nodes
    lists = [jobs, jobs[::-1], jobs[:5]]
    logits = (
        perturbed(policy, 0.1).unroll([[{"jobs": one}] for one in lists]).distribution.logits.numpy()[:, 0]
    )
    assert_close(logits[0, :6], logits[1, 5::-1], 1e-4)
    assert (np.abs(logits[0, :5] - logits[2, :5]).max() > 1e-3) == bool(layers)


@pytest.mark.parametrize("option", ["item_attention", "message_rounds"])
def test_an_option_without_effect_warns(option):
    with pytest.warns(UserWarning, match=f"`{option}` has no effect"):
        trp.Policy(BOX, SIX, units=4, **{option: 1})
