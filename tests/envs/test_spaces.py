import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

from repairgym.envs.base import UnicodeText


class Echo(gym.Env):
    def __init__(self):
        self.observation_space = UnicodeText(100)
        self.action_space = UnicodeText(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "naïve 語", {}

    def step(self, action):
        return action, 0.0, False, False, {}


SPEC = EnvSpec("Echo-v0", entry_point=Echo)


def test_any_text_up_to_the_length_is_a_member():
    space = UnicodeText(3)
    assert all(text in space for text in ("", "\0\n\t", "🙂🙂🙂"))
    assert not any(value in space for value in ("abcd", b"a", None))
    assert space == UnicodeText(3)
    assert space != UnicodeText(4)


@pytest.mark.parametrize("length", [2, 10**12])
def test_samples_are_seeded_members(length):
    def samples(seed):
        space = UnicodeText(length)
        space.seed(seed)
        return [space.sample() for _ in range(20)]

    assert samples(1) == samples(1) != samples(2)
    assert all(type(text) is str and text in UnicodeText(length) for text in samples(1))


@pytest.mark.filterwarnings("error")
def test_check_env_passes():
    check_env(gym.make(SPEC).unwrapped)


@pytest.mark.parametrize(
    ("mode", "options"), [("sync", {}), ("async", {}), ("async", {"shared_memory": False})]
)
def test_vector_environments_give_tuples_of_strings(mode, options):
    envs = gym.make_vec(SPEC, 2, vectorization_mode=mode, vector_kwargs=options)
    rounds = [("🙂" * 100, "é\0"), ("", "\ud800")]
    try:
        first, _ = envs.reset(seed=0)
        later = [envs.step(actions)[0] for actions in rounds]
        envs.step(envs.action_space.sample())
    finally:
        envs.close()
    assert [first, *later] == [("naïve 語", "naïve 語"), *rounds]
    assert type(first) is tuple
    assert type(first[0]) is str
    assert first in envs.observation_space


def test_shared_memory_is_read_live_and_never_cut():
    space = UnicodeText(3)
    memory = create_shared_memory(space, n=2)
    view = read_from_shared_memory(space, memory, n=2)
    write_to_shared_memory(space, 1, "é", memory)
    assert view[:] == ("", "é")
    with pytest.raises(ValueError, match="4 characters"):
        write_to_shared_memory(space, 0, "abcd", memory)
