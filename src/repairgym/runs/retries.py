"""Repeats work that failed for a transient reason."""

from collections.abc import Callable
from math import inf
from typing import Any, TypeVar, cast

import tenacity

_Function = TypeVar("_Function", bound=Callable[..., Any])


def retrying(
    is_transient: Callable[[BaseException], bool],
    tries: int,
    first_wait: float = 0,
    longest_wait: float = inf,
) -> Callable[[_Function], _Function]:
    """Give a decorator that calls a function, plain or async, up to `tries` times.

    The wait between two tries starts at `first_wait` seconds, and doubles up to `longest_wait`.
    The last error is raised as it is.
    """
    decorator = tenacity.retry(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(tries),
        wait=tenacity.wait_exponential(multiplier=first_wait, max=longest_wait),
        reraise=True,
    )
    return cast("Callable[[_Function], _Function]", decorator)
