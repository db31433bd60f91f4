import pytest
from rl.players import ACTIONS, SETTINGS, save_player

import repairgym


@pytest.fixture(scope="session")
def player(tmp_path_factory):
    return save_player(tmp_path_factory.mktemp("player"))


@pytest.fixture
def train(toy_task, player, tmp_path):
    def run(data=None, out="out", **settings):
        return repairgym.train(
            data or toy_task, out=tmp_path / out, **{"model": player} | SETTINGS | settings
        )

    return run


@pytest.fixture(scope="session")
def demonstration(toy_task, tmp_path_factory):
    """A run's folder, with one resolved episode and one that is not."""

    def act(episode):
        return ACTIONS[-1] if episode.turn else ACTIONS[episode.sample]

    out = tmp_path_factory.mktemp("demonstration")
    repairgym.rollout(toy_task, act, samples=2, out=out, backend="native", system_prompt="Fix it.")
    return out
