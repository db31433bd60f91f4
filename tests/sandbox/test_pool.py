from types import SimpleNamespace

from repairgym import Limits
from repairgym.sandbox.pool import Pool

from projects import eventually


class User:
    pass


def test_spares_start_only_for_an_image_or_a_user_that_comes_again():
    started = []
    backend = SimpleNamespace(start=lambda image, _: started.append(image.id) or SimpleNamespace(close=int))
    pool, users = Pool(), [User() for _ in range(4)]
    for user, name in zip(users, "abcc", strict=True):
        pool.take(backend, SimpleNamespace(id=name), Limits(), user)
    eventually(lambda: len(started) >= 6)
    pool.take(backend, SimpleNamespace(id="d"), Limits(), users[0])
    eventually(lambda: len(started) >= 9)
    for user in users:
        pool.leave(user)
    assert "".join(sorted(started)) == "abccccddd"
