"""The returns family: ours beside trfl, each under tf.function and under XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import trfl

from benchmarks.options import Options
from benchmarks.results import Result
from benchmarks.timing import warm_calls_per_second
from replayline.pipeline import returns

_BATCH, _GAMMA, _LAMBDA = 64, 0.99, 0.9


def _discounts(ended: tf.Tensor) -> tf.Tensor:
    return _GAMMA * (1 - tf.cast(ended, tf.float32))


def _our_lambda(reward: Any, v: Any, log_rho: Any, ended: Any) -> Any:
    never = tf.zeros_like(ended)
    return returns.lambda_returns(reward, v[1:], ended, never, gamma=_GAMMA, lambda_=_LAMBDA)


def _trfl_lambda(reward: Any, v: Any, log_rho: Any, ended: Any) -> Any:
    return trfl.multistep_forward_view(reward, _discounts(ended), v[1:], _LAMBDA, back_prop=False)


def _our_vtrace(reward: Any, v: Any, log_rho: Any, ended: Any) -> Any:
    never, log_mu = tf.zeros_like(ended), tf.zeros_like(log_rho)
    return returns.vtrace(
        reward, v[:-1], v[1:], ended, never, log_pi=log_rho, log_mu=log_mu, gamma=_GAMMA
    )


def _trfl_vtrace(reward: Any, v: Any, log_rho: Any, ended: Any) -> Any:
    return trfl.vtrace_from_importance_weights(log_rho, _discounts(ended), reward, v[:-1], v[-1])


_PAIRS = {"lambda": (_our_lambda, _trfl_lambda), "V-trace": (_our_vtrace, _trfl_vtrace)}


def _calls(function: Callable[..., Any], length: int, xla: bool) -> Callable[[], object]:
    reward, v, log_rho = np.random.default_rng(0).standard_normal(
        (3, length + 1, _BATCH), np.float32
    )
    inputs = map(tf.constant, (reward[1:], v, log_rho[1:], reward[1:] > 2))
    return functools.partial(tf.function(function, jit_compile=xla), *inputs)


def run(options: Options) -> Iterator[Result]:
    for method, pair in _PAIRS.items():
        for length, xla in ((20, False), (500, False), (500, True)):
            name = f"returns, {method}, {length} steps{', XLA' * xla}"
            if options.selects(name):
                calls = [_calls(function, length, xla) for function in pair]
                rates = [warm_calls_per_second(call) for call in calls * options.repeats]
                yield Result(
                    name=name,
                    unit="calls/s",
                    ours=rates[::2],
                    peers={"trfl": rates[1::2]},
                    target=2,
                )
