"""Time-boxed rates."""

from collections.abc import Callable
from time import perf_counter

SECONDS = 0.5
WARM_UP_SECONDS = 0.15


def calls_per_second(
    call: Callable[[], object],
    *,
    seconds: float = SECONDS,
    min_calls: int = 1,
    finish: Callable[[], object] = lambda: None,
) -> float:
    """Repeats `call` for `seconds` and at least `min_calls` times. `finish` is timed too."""
    calls = 0
    start = perf_counter()
    while calls < min_calls or perf_counter() - start < seconds:
        call()
        calls += 1
    finish()
    return calls / (perf_counter() - start)


def warm_calls_per_second(call: Callable[[], object]) -> float:
    """The rate of `call` once it has started up and used what it prefetched while doing so."""
    call()
    calls_per_second(call, seconds=WARM_UP_SECONDS, min_calls=2)
    return calls_per_second(call, min_calls=6)
