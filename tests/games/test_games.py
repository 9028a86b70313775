"""PettingZoo games: each agent's episodes must be those in the game's own books."""

import functools

import numpy as np
import pettingzoo
import pytest
from games.inns import ParallelInn, TurnInn
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kit import learner_for
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.envs import WithState, open_envs
from tfrnnpolicy.games import match

INNS = pytest.mark.parametrize("inn", [TurnInn, ParallelInn])
SPACES = TurnInn().observation_space("ann"), TurnInn().action_space("ann")
tictactoe = functools.partial(pettingzoo.make, "aec", "classic/tictactoe-v3")


def guest(core="gru", **options):
    history = {"previous_action": True, "previous_reward": True}
    return perturbed(CORES[core](*SPACES, masked_actions=True, **history, **options))


@functools.cache
def regular():
    """A policy that no test changes."""
    return guest()


def stays_by_step(books):
    """The stay and the time of each observation that was acted on."""
    stays = [stay for book in books for stay in book]
    return {seen.tobytes(): (stay, time) for stay in stays for time, seen in enumerate(stay.observations)}


def replayed(policy, stay):
    """The policy's outputs on one whole episode, with its final observation if it was cut short."""
    observations = stay.observations + [stay.final] * (stay.end == "truncated")
    count = len(observations)
    return policy.unroll(
        np.array([observations]),
        is_first=np.arange(count)[None] == 0,
        action_mask=np.ones((1, count, 3), bool),
        previous_action=np.array([[0, *stay.actions][:count]]),
        previous_reward=np.float32([[0, *stay.rewards][:count]]),
    )


def first_legal(observation, mask):
    return int(np.argmax(mask))


@INNS
@pytest.mark.parametrize("seats", ["all", None, ["cy"], ["ann", "cy"]])
@settings(max_examples=3, deadline=None, derandomize=True, phases=[Phase.generate])
@given(seed=st.integers(0, 10_000))
def test_every_decision_is_recorded_once_with_what_it_earned(inn, seats, seed):
    books = []
    make = functools.partial(inn, books)
    env = make if seats == "all" else trp.Versus(make, "random", seats)
    with trp.Collector(regular(), env, num_envs=3, seed=seed) as collector:
        steps = list(collector.steps(60))
        batch, finished = collector.envs.batch, collector.envs.finished
    for row, agent in enumerate(batch.agents):
        stays = [stay for stay in books[row // batch.rows_per_env] if stay.agent == agent]
        expected = [
            (*seen, stay.actions[time], stay.rewards[time], time == 0)
            + tuple(time == len(stay.actions) - 1 and stay.end == end for end in ("terminated", "truncated"))
            for stay in stays
            for time, seen in enumerate(stay.observations)
        ]
        names = ("actions", "rewards", "is_first", "terminated", "truncated")
        found = [
            (*s["observations"][row], *(s[name][row] for name in names)) for s in steps if s["mask"][row]
        ]
        assert found == expected[: len(found)] and len(found) >= len(expected) - 1
        assert not any(step[name][row] for step in steps if not step["mask"][row] for name in names[1:])
        if seats == "all":
            ended = [(episode.total_reward, episode.length) for episode in finished if episode.env == row]
            assert ended == [(stay.total, len(stay.actions)) for stay in stays if stay.end]


@pytest.mark.parametrize("core", CORES)
def test_training_sees_what_acting_saw_across_holes_and_rollouts(core):
    policy = guest(core)
    with trp.Collector(policy, TurnInn, num_envs=2, seed=1) as collector:
        collector.collect(7)
        rollout = collector.collect(24)
    inputs = {name: rollout[name] for name in ("mask", "state", *policy.network.interface.input_names)}
    outputs, real = policy.unroll(**inputs), rollout["mask"]
    assert 0.2 < real.mean() < 0.5
    assert_close(outputs.distribution.log_prob(rollout["actions"])[real], rollout["log_prob"][real], 1e-4)
    assert_close(outputs.value[real], rollout["value"][real], 1e-4)


@pytest.mark.parametrize("versus", [False, True])
def test_values_and_advantages_are_those_of_each_agent_alone(versus):
    books, policy = [], regular()
    make = functools.partial(TurnInn, books)
    with trp.Collector(
        policy, trp.Versus(make, "random") if versus else make, num_envs=2, seed=2
    ) as collector:
        rollout = collector.collect(20)
        collector.collect(20)  # so that the books hold what followed
    ended, real = rollout["terminated"] | rollout["truncated"], rollout["mask"]
    advantages = trp.returns.generalized_advantages(
        rollout["rewards"], rollout["value"], rollout["next_value"], ended, 0.9, 0.8, real
    )
    steps, values, expected, later = stays_by_step(books), {}, np.zeros_like(advantages), {}
    for row, tick in np.argwhere(real)[::-1]:
        stay, time = steps[rollout["observations"][row, tick].tobytes()]
        if id(stay) not in values:
            values[id(stay)] = [*replayed(policy, stay).value[0].numpy(), 0.0]
        value, following = values[id(stay)][time : time + 2]
        error = stay.rewards[time] + 0.9 * following - value
        expected[row, tick] = later[id(stay)] = error + 0.9 * 0.8 * later.get(id(stay), 0.0)
    assert rollout["truncated"].any() and rollout["terminated"].any() and not real.all()
    assert_close(advantages, expected, 1e-4)


def test_waiting_does_not_change_the_scale_of_rewards():
    rewards = np.float32([[1, 2, 3, 4]])
    dense = {"rewards": rewards, "mask": rewards > 0, "is_first": rewards == 1, "terminated": rewards < 0}
    spread = {name: np.insert(value, [1, 1, 3], 0, axis=1) for name, value in dense.items()}
    found = learner_for("PPO").scaled_rewards(spread, 0.5)[spread["mask"]]
    assert_close(found, learner_for("PPO").scaled_rewards(dense, 0.5)[0])


@INNS
def test_evaluate_and_record_count_agents_episodes(inn):
    books = []
    found = trp.evaluate(
        regular(), functools.partial(inn, books), 40, num_envs=2, seed=3, info_keys=["moves"]
    )
    stays = [(stay.agent, stay.total, len(stay.actions)) for book in books for stay in book if stay.end]
    for episode in zip(found.agents, found.returns, found.lengths):
        stays.remove(episode)
    assert len(found.returns) == 40 and len(stays) < 16 and found.wins is None
    assert (found.lengths == 0).any() == (inn is TurnInn)
    assert found.by_agent["cy"].mean_return == found.returns[found.agents == "cy"].mean()
    assert len(found.by_agent["cy"].info["moves"]) == (found.agents == "cy").sum() and "  cy: " in str(found)

    books.clear()
    episodes = trp.record(regular(), functools.partial(inn, books), 25, num_envs=2, seed=3)
    stays = [(stay.total, len(stay.actions)) for book in books for stay in book if stay.end]
    for episode in zip(episodes.returns, episodes.lengths):
        stays.remove(episode)
    assert len(episodes) == 25 and episodes.masked


def test_seats_are_counted_equally_and_the_outcome_follows_the_books():
    policy = trp.GRUPolicy.from_env(tictactoe, units=8, seed=0)
    shared = trp.evaluate(policy, tictactoe, 100, seed=0, greedy=False)
    assert [len(part.returns) for part in shared.by_agent.values()] == [50, 50] and shared.returns.sum() == 0
    found = trp.evaluate(policy, tictactoe, 60, seed=0, opponent="random")
    assert [len(part.returns) for part in found.by_agent.values()] == [30, 30]
    assert (found.wins, found.draws, found.losses) == tuple((found.returns == x).sum() for x in (1, 0, -1))
    assert f"{found.wins} won" in str(found) and found.info == {}


def test_an_outcome_waits_for_the_end_of_the_game():
    class NoReturn(TurnInn):
        def join(self, agent):
            if agent not in self.guests:
                super().join(agent)

    game = NoReturn()
    found = trp.evaluate(regular(), trp.Versus(game, first_legal, ["bob"]), 30, seed=0)
    leads = [
        stay.total - max(other.total for other in game.stays if other.game == stay.game and other is not stay)
        for stay in game.stays
        if stay.agent == "bob" and stay.end
    ]
    assert found.outcomes.tolist() == np.sign(leads[:30]).tolist() and found.wins and found.losses


def assert_played_by(policy, stays):
    """Each action is the one that a lone `Actor` takes, given the game's own books."""
    actor = trp.Actor(policy)
    assert sum(len(stay.actions) for stay in stays) > 20
    for stay in stays:
        actor.reset()
        for seen, mask, action, paid in zip(stay.observations, stay.masks, stay.actions, [0, *stay.rewards]):
            assert actor(seen, action_mask=mask, previous_reward=paid) == action


@pytest.mark.parametrize(
    ("inn", "exported"),
    [(TurnInn, False), (ParallelInn, False), pytest.param(TurnInn, True, marks=pytest.mark.slow)],
)
def test_both_sides_have_a_memory_for_each_agent(inn, exported, tmp_path):
    books, rival = [], perturbed(guest("lstm"), 0.5, seed=5)
    sides = [one.export(tmp_path / one.name) if exported else one for one in (regular(), rival)]
    env = trp.Versus(functools.partial(inn, books), sides[1], ["bob"], greedy=True)
    trp.evaluate(sides[0], env, 24, num_envs=3, seed=0)
    stays = [stay for book in books for stay in book]
    assert_played_by(regular(), [stay for stay in stays if stay.agent == "bob"])
    assert_played_by(rival, [stay for stay in stays if stay.agent != "bob"])


def test_a_snapshot_keeps_its_weights_and_plays_its_episodes_to_the_end():
    books, policy = [], guest()
    pool = trp.Snapshots(policy, size=1, every=1, latest=0)
    env = trp.Versus(functools.partial(ParallelInn, books), pool, ["bob"], greedy=True)
    eras, begun = [], {}
    with trp.Collector(policy, env, num_envs=8, seed=0) as collector:
        for era in range(3):
            eras.append(perturbed(policy, 0.5, seed=era).get_weights())
            collector.collect(6)
            begun = {id(stay): era for book in books for stay in book if stay.actions} | begun
    assert len(pool.pool) == 1
    for era, weights in enumerate(eras):
        policy.set_weights(weights)
        stays = [stay for book in books for stay in book if stay.agent != "bob"]
        assert_played_by(policy, [stay for stay in stays if begun.get(id(stay)) == era])


def test_a_checkpoint_holds_the_pool_also_with_overlap(tmp_path):
    def run():
        policy = guest()
        pool = trp.Snapshots(policy, size=3, every=20)
        learner = learner_for("PPO", policy, "graph", overlap=True)
        learner.fit(trp.Versus(TurnInn, pool), 150, num_envs=4, epochs=1, checkpoint_dir=tmp_path, verbose=0)
        return pool

    trained, resumed = run(), run()
    assert len(trained.pool) == 3 and resumed.env_steps == trained.env_steps
    assert_close(resumed.pool, trained.pool, 0)
    assert any((old != new).any() for old, new in zip(trained.pool[0], trained.pool[2]))


def test_the_random_opponent_is_uniform_over_legal_actions():
    books = []
    trp.evaluate(regular(), trp.Versus(functools.partial(ParallelInn, books), "random", ["cy"]), 100, seed=0)
    stays = [stay for book in books for stay in book if stay.agent != "cy"]
    lowest = [action == mask.argmax() for stay in stays for action, mask in zip(stay.actions, stay.masks)]
    assert len(lowest) > 800 and abs(np.mean(lowest) - 0.5) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("opponent", [None, "random"])
def test_workers_change_nothing(opponent):
    env = TurnInn if opponent is None else trp.Versus(TurnInn, opponent)
    rollouts = []
    for workers in (0, 2):
        with trp.Collector(regular(), env, num_envs=3, workers=workers, seed=4) as collector:
            rollouts.append((collector.collect(30), collector.envs.batch.agents))
    assert_close(rollouts[0][0], rollouts[1][0], 0)
    assert rollouts[0][1] == rollouts[1][1]


def test_a_replay_links_each_agents_own_steps():
    books = []
    learner = learner_for("R2D2", guest(), warmup_steps=10_000)
    learner.fit(functools.partial(TurnInn, books), 80, num_envs=2, sequence_length=4, burn_in=0, verbose=0)
    replay, steps = learner._replay, stays_by_step(books)
    batch = replay.batch(replay.sample(50, np.random.default_rng(0)))
    for seen, rewards, learned in zip(batch["observations"], batch["rewards"], batch["loss_mask"]):
        stay, time = steps[seen[0].tobytes()]
        count = learned.sum()
        assert_close(seen[:count], np.array(stay.observations[time : time + count]))
        assert rewards[:count].tolist() == stay.rewards[time : time + count]
    assert batch["loss_mask"].sum(1).max() == 4


@INNS
def test_the_state_goes_to_the_critic_alone(inn):
    policy = perturbed(trp.GRUPolicy.from_env(lambda: WithState(inn()), units=8, seed=0))
    with trp.Collector(policy, lambda: WithState(inn()), seed=0) as collector:
        rollout = collector.collect(12)
    seen, mask = rollout["observations"], rollout["action_mask"]
    assert seen["state"][rollout["mask"]].max() > 1
    ours, other = (policy.unroll(seen | {"state": seen["state"] + x}, action_mask=mask) for x in (0, 5))
    assert_close(*(outputs.distribution.entropy() for outputs in (ours, other)))
    assert np.abs(ours.value - other.value).max() > 1e-3
    assert trp.Actor(policy)({"observation": seen["observation"][0, 0]}, action_mask=[0, 1, 0]) == 1


def test_lists_of_changing_length_are_held_while_their_agent_waits():
    class Queue(TurnInn):
        def observation_space(self, agent):
            return spaces.Sequence(spaces.Box(-np.inf, np.inf, (2,)), stack=True)

        def last(self, observe=True):
            seen, *rest = super().last()
            return np.tile(seen, (1 + self.moves, 1)), *rest

    policy = perturbed(trp.GRUPolicy.from_env(Queue, units=8, seed=0))
    with trp.Collector(policy, Queue, seed=0) as collector:
        rollout = collector.collect(30)
    inputs = {name: rollout[name] for name in ("mask", *policy.network.interface.input_names)}
    assert rollout["observations"].lengths.max() > 4
    assert_close(policy.unroll(**inputs).value[rollout["mask"]], rollout["value"][rollout["mask"]], 1e-4)


def test_a_curriculum_reaches_each_game_and_a_given_game_counts_once():
    envs = open_envs(lambda: pettingzoo.make("parallel", "sisl/pursuit-v6", n_pursuers=3), 2)
    envs.set_attr("render_mode", "rgb_array")
    assert envs.call("render_mode") == ["rgb_array"] * 2 and envs.num_envs == 6
    assert [game.render_mode for game in envs.call("unwrapped")] == ["rgb_array"] * 2
    with pytest.raises(AttributeError, match="levle"):
        envs.set_attr("levle", 2)
    assert open_envs(TurnInn(), 1).agents == TurnInn.possible_agents


def changed(inn, **members):
    return type("Changed", (inn,), members)


def spoiled(part, value):
    """A parallel game in which one part of every step's result is `value` for bob."""

    def step(self, actions):
        result = ParallelInn.step(self, actions)
        result[part]["bob"] = value
        return result

    return changed(ParallelInn, step=step)


def stranger(self, seed=None):
    TurnInn.reset(self, seed)
    self.views["dee"], self.agent_selection = self.views[self.agent_selection], "dee"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            changed(TurnInn, action_space=lambda _, agent: spaces.Discrete(len(agent))),
            "'ann' and 'cy'.*action",
        ),
        (
            changed(ParallelInn, observation_space=lambda _, agent: spaces.Box(0, 1, (len(agent),))),
            "'ann' and 'cy' have different observation",
        ),
        (changed(TurnInn, possible_agents=[]), "no `possible_agents`"),
        (changed(TurnInn, reset=stranger), "'dee' is in the game, but not in `possible_agents`"),
        (changed(TurnInn, step=lambda self, x: x is None or TurnInn.step(self, x)), "did not remove it"),
        (changed(TurnInn, join=lambda *_: None), "No agent has a move"),
        (spoiled(0, np.float32([np.nan, 0])), "nan at game 0, agent 'bob'"),
        (spoiled(0, np.zeros(5)), "At game 0, agent 'bob'"),
        (spoiled(1, np.inf), "`reward` is inf for the agent 'bob'"),
        (spoiled(1, None), "`reward` is None for the agent 'bob'"),
        (spoiled(4, {}), "`action_mask` is missing at game 0, agent 'bob'"),
        (spoiled(4, {"action_mask": [0, 0, 0]}), "no action at game 0, agent 'bob'"),
        (trp.Versus(spoiled(4, {"action_mask": [0, 0, 0]}), "random"), "opponent's agent 'bob'"),
        (trp.Versus("CartPole-v1", "random"), "needs a PettingZoo env"),
        (trp.Versus(TurnInn, "random", ["dee"]), "`seats`: expected some of the agents"),
        (trp.Versus(TurnInn, "random", ["ann", "bob", "cy"]), "but not all"),
        (trp.Versus(ParallelInn, lambda *_: None), "`opponent` returned None at game 0"),
        (
            trp.Versus(changed(TurnInn, join=lambda s, x: x == "cy" or TurnInn.join(s, x)), "random", "cy"),
            "took no part",
        ),
    ],
)
def test_a_bad_game_is_named(env, message, monkeypatch):
    monkeypatch.setattr(match, "_MOST_GAMES_WITHOUT_LEARNER", 10)
    with pytest.raises(ValueError, match=message):
        trp.evaluate(regular(), env, 20, num_envs=1, seed=0)


def test_bad_arguments_are_named():
    for call, error, message in [
        (lambda: trp.Versus(TurnInn, "randon"), FileNotFoundError, "expected 'random'"),
        (lambda: trp.Versus(TurnInn, 3), TypeError, "`opponent`"),
        (lambda: trp.Versus(TurnInn, learner_for("BC")), TypeError, "pass its `.policy`"),
        (lambda: trp.Versus(TurnInn, "random", greedy=True), ValueError, "`greedy`"),
        (lambda: trp.Snapshots(regular(), size=0), ValueError, "`size`"),
        (
            lambda: trp.evaluate(regular(), trp.Versus(TurnInn, "random"), opponent="random"),
            ValueError,
            "already",
        ),
        (lambda: open_envs(trp.Versus(tictactoe, regular())), ValueError, "`opponent`.*does not fit"),
        (lambda: open_envs(TurnInn(), 3), ValueError, "already 1 env"),
        (lambda: WithState(tictactoe()), ValueError, "`state_space`"),
        (lambda: WithState(TurnInn), TypeError, "lambda: WithState"),
    ]:
        with pytest.raises(error, match=message):
            call()


class Secrets(pettingzoo.AECEnv):
    """Each agent sees a bit on its first turn and must name it on its second. It is paid while it waits."""

    possible_agents = ("first", "second")
    metadata = {"name": "secrets"}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None or not hasattr(self, "rng") else self.rng
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "first", []
        self.bits = dict(zip(self.agents, self.rng.integers(2, size=2)))
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.bits[agent] if len(self.moves) < 2 else 2

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves.append(action)
        self.agent_selection = self.agents[len(self.moves) % 2]
        if len(self.moves) == 4:
            self.rewards = {
                agent: int(x == self.bits[agent]) for agent, x in zip(self.agents, self.moves[2:])
            }
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def test_a_game_that_only_empties_its_agents_still_pays_them():
    class Abrupt(Secrets):
        def step(self, action):
            super().step(action)
            if len(self.moves) == 4:
                self.agents = []

    policy = trp.GRUPolicy.from_env(Secrets, units=8, seed=0)
    abrupt, orderly = (trp.evaluate(policy, game, 20, seed=0).returns for game in (Abrupt, Secrets))
    assert abrupt.any() and abrupt.tolist() == orderly.tolist()


def test_a_truncation_without_an_observation_warns():
    class Silent(ParallelInn):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    with pytest.warns(UserWarning, match="no final observation"):
        assert len(trp.record(regular(), Silent, 10, seed=0)) == 10


def test_conditional_actions_are_legal_on_both_sides():
    class Orders(ParallelInn):
        def action_space(self, agent):
            return spaces.Dict(unit=spaces.Discrete(2), target=spaces.Discrete(3))

        def observe(self, staying, leaving):
            observations, infos = super().observe(staying, leaving)
            masks = {agent: info["action_mask"] for agent, info in infos.items()}
            tables = {
                agent: {"unit": [1, 1], "target": np.array([x, np.roll(x, 1)])} for agent, x in masks.items()
            }
            return observations, {agent: {"action_mask": table} for agent, table in tables.items()}

        def step(self, actions):
            return super().step({agent: (x["target"] - x["unit"]) % 3 for agent, x in actions.items()})

    policy = trp.GRUPolicy.from_env(Orders, units=8, action_head=trp.heads.Conditional(["unit", "target"]))
    found = trp.evaluate(policy, Orders, 20, opponent=policy, greedy=False, seed=0)
    assert found.wins + found.draws + found.losses == 20
    with pytest.raises(ValueError, match="'random' cannot draw from masks that are tables"):
        trp.evaluate(policy, Orders, 20, opponent="random", seed=0)


@pytest.mark.slow
def test_ppo_learns_a_game_that_needs_memory_and_bc_copies_it():
    policy = trp.GRUPolicy.from_env(Secrets, units=16, seed=0)
    history = trp.PPO(policy, rollout_length=16).fit(Secrets, 8_000, epochs=4, seed=0, verbose=0)
    assert history.history["episode_return"][-1] > 0.8 and history.history["episode_length"][-1] == 2
    assert [part.mean_return for part in trp.evaluate(policy, Secrets, seed=1).by_agent.values()] == [1, 1]
    episodes = trp.record(policy, Secrets, 200, seed=2)
    pupil = trp.LSTMPolicy.from_episodes(episodes, units=16, seed=0)
    trp.BC(pupil, learning_rate=0.01).fit(episodes, epochs=30, batch_size=50, seed=0, verbose=0)
    assert trp.evaluate(pupil, Secrets, seed=3).mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["R2D2", "SAC"])
def test_a_replay_learner_learns_it_too(name):
    policy = trp.GRUPolicy.from_env(Secrets, units=16, seed=0)
    learner = learner_for(name, policy, "graph", warmup_steps=200, updates_per_step=1 / 8, learning_rate=0.01)
    learner.fit(Secrets, 3_000, sequence_length=2, burn_in=0, seed=0, verbose=0)
    assert trp.evaluate(policy, Secrets, seed=1).mean_return == 1
