"""Logs that other tools wrote. Their licences keep them out of this repository."""

from pathlib import Path

import gymnasium as gym
import pytest

from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.spaces.spec import action_spec, difference, observation_spec

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the real logs are not at ../shared/data")


@pytest.mark.parametrize(
    ("name", "count", "steps", "mean_return", "env_id"),
    [
        ("stable_baselines/expert_cartpole.npz", 100, 49_527, pytest.approx(495.27), "CartPole-v1"),
        ("stable_baselines/expert_pendulum.npz", 100, 20_000, pytest.approx(-149.9, abs=0.05), "Pendulum-v1"),
        ("rllib/cartpole_small.json", 3, 102, 34, "CartPole-v1"),
        ("rllib/cartpole_large_2020-07_packed.json", 22, 4200, pytest.approx(4200 / 22), "CartPole-v1"),
    ],
)
def test_a_gymnasium_log_fits_its_env(name, count, steps, mean_return, env_id):
    episodes, env = Episodes.load(DATA / name), gym.make(env_id)
    assert (len(episodes), episodes.num_steps, episodes.returns.mean()) == (count, steps, mean_return)
    assert difference(action_spec(episodes.action_space), action_spec(env.action_space), bounds=True) is None
    assert (
        difference(observation_spec(episodes.observation_space), observation_spec(env.observation_space))
        is None
    )


def test_coach_ends_each_episode_with_its_final_observation():
    episodes = Episodes.load(DATA / "coach/acrobot_dataset.csv")
    assert (len(episodes), episodes.num_steps) == (30, 9804)
    assert episodes.returns.mean() == pytest.approx(-326.233, abs=5e-4)
    assert episodes._store.has_final.all() and episodes.observation_space.shape == (6,)
    assert episodes.terminated.tolist() == (episodes.lengths < 500).tolist()


def test_reagent_samples_steps_out_of_order():
    episodes = Episodes.load(DATA / "reagent/cartpole_training_data.json")
    assert (len(episodes), episodes.num_steps, episodes.returns.sum()) == (85, 200, 200)
    assert episodes.observation_space.shape == (4,) and "gaps" in episodes.summary()


def test_rllib_dones_at_the_time_limit():
    path = DATA / "rllib/cartpole_large_2020-07_packed.json"
    assert Episodes.load(path).terminated.tolist() == [True] * 21 + [False]
    limited = Episodes.load(path, time_limit=200)
    assert limited.terminated[:-1].tolist() == (limited.lengths[:-1] < 200).tolist()


def test_matlab_rows_after_the_end_are_dropped():
    episodes = Episodes.load(DATA / "matlab/AlgoRein_v24.mat")
    assert episodes.lengths.tolist() == [61]
    assert episodes.returns[0] == pytest.approx(277.577, abs=5e-4)
    assert (episodes.observation_space.shape, episodes.action_space.shape) == ((3,), (2,))
    assert "Dropped 38 rows" in episodes.summary()
