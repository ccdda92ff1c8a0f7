"""Returns, advantages and priorities: pure, masked, XLA-compilable TensorFlow functions.

Everything is time-major. Step t is an observation, the action taken on it, the reward that followed
and the flags `terminated` and `truncated`; if both are set, termination wins. Where `mask` is False
the result is 0, and the inputs, even NaN or inf, reach neither values nor gradients.

Flags and masks are [T, B] and cover any further axes of the data. Parameters such as `gamma` are
scalars or broadcast against `reward`. Results are float64 if the value estimates are, and otherwise
float32. Nothing here stops gradients.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf
from numpy.typing import ArrayLike

__all__ = [
    "VTrace",
    "backward_scan",
    "gae",
    "lambda_returns",
    "max_mean_priority",
    "n_step_returns",
    "normalize_advantages",
    "q_sigma",
    "rescale",
    "retrace",
    "tree_backup",
    "unrescale",
    "vtrace",
]

TensorLike: TypeAlias = tf.Tensor | ArrayLike


class VTrace(NamedTuple):
    """Targets for the critic and importance-weighted advantages for the policy."""

    targets: tf.Tensor
    advantages: tf.Tensor


def backward_scan(a: TensorLike, b: TensorLike) -> tf.Tensor:
    """Solves the recurrence behind every return in this module.

        G[t] = a[t] + b[t] * G[t+1],    G[T] = 0

    `a` and the result are [T, ...], and `b` broadcasts to that. Under XLA, or if T is unknown when
    tracing, this is a loop. Elsewhere each op has a dispatch cost, so it takes log2(T) rounds over
    whole arrays (Hillis and Steele 1986, "Data Parallel Algorithms").
    """
    total = _float(a)
    factor = tf.broadcast_to(_float(b, total.dtype), tf.shape(total))
    length = total.shape[0]
    if length is None or tf.__internal__.get_enclosing_xla_context() is not None:
        return _loop_scan(total, factor)
    span = 1
    while span < length:
        # Invariant: G[t] = total[t] + factor[t] * G[t + span].
        total, factor = total + factor * _ahead(total, span), factor * _ahead(factor, span)
        span *= 2
    return total


def n_step_returns(
    reward: TensorLike,
    v_next: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    n: int,
    gamma: TensorLike,
    mask: TensorLike | None = None,
) -> tf.Tensor:
    """The n-step return from every step (Sutton and Barto 2018, section 7.1).

        G[t] = sum(gamma^k * r[t+k] for k < m) + gamma^m * (1 - terminated[t+m-1]) * v_next[t+m-1]

    m is n, or less where the episode, the mask or the segment ends first. `v_next[t]` values the
    observation that followed step t. Inputs and result are [T, B, ...]; memory grows with n * T.
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}")
    steps = _Segment(reward, v_next, terminated, truncated, gamma, mask)
    a = steps.reward + steps.discount * _keep(~steps.continues, steps.v_next)
    b = _keep(steps.continues, steps.discount)
    # Column t lists the steps of return t. Repeats of the last step are inert, since its b is 0.
    length = tf.shape(a)[0]
    rows = min(n, a.shape[0] or n)
    index = tf.minimum(tf.range(rows)[:, None] + tf.range(length), length - 1)
    one_step = steps.reward + steps.discount * steps.v_next
    terms = tf.concat([tf.gather(a, index[:-1]), tf.gather(one_step, index[-1:])], axis=0)
    return backward_scan(terms, tf.gather(b, index))[0]


def lambda_returns(
    reward: TensorLike,
    v_next: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    gamma: TensorLike,
    lambda_: TensorLike,
    average_reward: TensorLike = 0.0,
    mask: TensorLike | None = None,
) -> tf.Tensor:
    """Lambda-returns over a segment that may cross episodes (Sutton and Barto 2018, chapter 12).

        G[t] = r[t] - average_reward
               + gamma * (1 - terminated[t]) * ((1 - l[t]) * v_next[t] + l[t] * G[t+1])

    l[t] is lambda, or 0 where the episode, the mask or the segment ends. For the average-reward
    setting pass gamma=1 and the estimate of the reward per step. `v_next[t]` values the observation
    that followed step t: after a truncation, the final one. Inputs and result are [T, B, ...].
    """
    steps = _Segment(reward, v_next, terminated, truncated, gamma, mask)
    trace = _keep(steps.continues, _float(lambda_, steps.dtype))
    excess = steps.reward - _keep(steps.real, _float(average_reward, steps.dtype))
    return backward_scan(
        excess + steps.discount * (1 - trace) * steps.v_next, steps.discount * trace
    )


def gae(
    reward: TensorLike,
    v: TensorLike,
    v_next: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    gamma: TensorLike,
    lambda_: TensorLike,
    average_reward: TensorLike = 0.0,
    mask: TensorLike | None = None,
) -> tf.Tensor:
    """Generalized advantage estimates (Schulman et al. 2016).

        delta[t] = r[t] - average_reward + gamma * (1 - terminated[t]) * v_next[t] - v[t]
        A[t] = delta[t] + gamma * l[t] * A[t+1]

    l and the arguments are as in `lambda_returns`, which equals `A + v` as long as `v_next[t]` is
    `v[t+1]` within an episode. Inputs and result are [T, B, ...].
    """
    steps = _Segment(reward, v_next, terminated, truncated, gamma, mask)
    excess = steps.reward - _keep(steps.real, _float(average_reward, steps.dtype))
    delta = excess + steps.discount * steps.v_next - steps.read("v", v)
    trace = _keep(steps.continues, _float(lambda_, steps.dtype))
    return backward_scan(delta, steps.discount * trace)


def vtrace(
    reward: TensorLike,
    v: TensorLike,
    v_next: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    log_pi: TensorLike,
    log_mu: TensorLike,
    gamma: TensorLike,
    lambda_: TensorLike = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
    max_policy_rho: float = 1.0,
    mask: TensorLike | None = None,
) -> VTrace:
    """V-trace targets and policy-gradient advantages (Espeholt et al. 2018, IMPALA).

        delta[t] = r[t] + gamma * (1 - terminated[t]) * v_next[t] - v[t]
        D[t] = min(max_rho, rho[t]) * delta[t] + gamma * l[t] * min(max_c, rho[t]) * D[t+1]
        targets[t] = v[t] + D[t]
        advantages[t] = min(max_policy_rho, rho[t]) * (delta[t] + gamma * l[t] * D[t+1])

    rho is `exp(log_pi - log_mu)`, from the log-probabilities of the action taken under the target
    and behaviour policies. l is as in `lambda_returns`. Inputs and results are [T, B, ...].
    """
    _require_behaviour("log_mu", log_mu)
    steps = _Segment(reward, v_next, terminated, truncated, gamma, mask)
    value = steps.read("v", v)
    log_rho = steps.read("log_pi", log_pi) - steps.read("log_mu", log_mu)

    def rho(limit: float) -> tf.Tensor:
        # Clipping after an exp that overflowed would give a NaN gradient.
        return tf.exp(tf.minimum(log_rho, tf.math.log(_float(limit, steps.dtype))))

    delta = steps.reward + steps.discount * steps.v_next - value
    decay = steps.discount * _keep(steps.continues, _float(lambda_, steps.dtype))
    correction = backward_scan(rho(max_rho) * delta, decay * rho(max_c))
    return VTrace(value + correction, rho(max_policy_rho) * (delta + decay * _ahead(correction)))


def q_sigma(
    q: TensorLike,
    policy: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    gamma: TensorLike,
    sigma: TensorLike,
    mu: TensorLike | None = None,
    on_policy: bool = False,
    final_action: bool = False,
    mask: TensorLike | None = None,
) -> tf.Tensor:
    """Q(sigma) targets for a window of n+1 positions (De Asis et al. 2018).

        G[n] = Q[n]
        G[k-1] = r[k-1] + gamma * (1 - terminated[k-1]) * (B[k] + c[k] * (G[k] - Q[k]))
        c = sigma * rho + (1 - sigma) * pi
        B = sigma * rho * Q + (1 - sigma) * V

    Q and pi belong to the action taken, V is the mean of `q` under `policy`, and rho is `pi / mu`,
    or 1 if `on_policy`. The window stops at its first episode end; later positions need no mask.

    Args:
        q: [n+1, B, A], the value of every action at each position.
        policy: [n+1, B, A], the target policy's probabilities.
        action: [n+1, B], as are `reward`, `terminated`, `truncated`, `mu` and `mask`.
        gamma: Broadcasts to [n+1, B].
        sigma: Broadcasts to [n+1, B]. 1 is Sarsa and 0 is tree backup.
        mu: The behaviour probability of the action taken. Required unless `on_policy`. A value
            that is not positive gives NaN rather than a plausible target.
        final_action: Whether an action was drawn at the observation that follows a truncation. If
            not, B is V there.
        mask: Which positions hold a real step. `q` and `policy` are also read one position after
            a real step that did not terminate, since that is where it bootstraps.

    Returns:
        [n, B]. Row k is the (n-k)-step target of position k, so row 0 is the sampled step's.
    """
    window = _Window(q, policy, action, reward, terminated, truncated, gamma, mask, final_action)
    rho = 1.0 if on_policy else window.rho(mu)
    sampled = window.at_actions(sigma)
    return window.targets(
        c=sampled * rho + (1 - sampled) * window.pi,
        backup=sampled * rho * window.q + (1 - sampled) * window.v,
    )


def tree_backup(
    q: TensorLike,
    policy: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    gamma: TensorLike,
    lambda_: TensorLike = 1.0,
    mask: TensorLike | None = None,
) -> tf.Tensor:
    """Tree-backup targets, which need no behaviour probabilities (Precup et al. 2000).

    The recurrence of `q_sigma` with `c = lambda * pi` and `B = V`, and its shapes: `q` and `policy`
    are [n+1, B, A], the rest [n+1, B], and the result [n, B].
    """
    window = _Window(q, policy, action, reward, terminated, truncated, gamma, mask)
    return window.targets(c=window.at_actions(lambda_) * window.pi, backup=window.v)


def retrace(
    q: TensorLike,
    policy: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    *,
    gamma: TensorLike,
    mu: TensorLike,
    lambda_: TensorLike = 1.0,
    mask: TensorLike | None = None,
) -> tf.Tensor:
    """Retrace(lambda) targets (Munos et al. 2016).

    The recurrence of `q_sigma` with `c = lambda * min(1, pi / mu)` and `B = V`, and its shapes: `q`
    and `policy` are [n+1, B, A], the rest [n+1, B], and the result [n, B].
    """
    window = _Window(q, policy, action, reward, terminated, truncated, gamma, mask)
    rho = window.rho(mu)
    clipped = tf.where(rho > 1, tf.ones_like(rho), rho)  # Passes NaN on, on every backend.
    return window.targets(c=window.at_actions(lambda_) * clipped, backup=window.v)


def rescale(x: TensorLike, epsilon: float = 1e-3) -> tf.Tensor:
    """Squashes values, elementwise (Pohlen et al. 2018; Kapturowski et al. 2019).

    h(x) = sign(x) * (sqrt(|x| + 1) - 1) + epsilon * x
    """
    value = _float(x)
    # This form has no cancellation near 0, and the right gradient at 0.
    return value / (tf.sqrt(tf.abs(value) + 1) + 1) + epsilon * value


def unrescale(x: TensorLike, epsilon: float = 1e-3) -> tf.Tensor:
    """The inverse of `rescale`, elementwise (Pohlen et al. 2018).

        s = 2x / (1 + 2 epsilon + sqrt((1 + 2 epsilon)^2 + 4 epsilon |x|))
        h^-1(x) = s * (|s| + 2)

    The usual closed form subtracts nearly equal numbers and divides by epsilon, which loses small
    values in float32. This is the same root of the same quadratic, with no subtraction.
    """
    value = _float(x)
    slope = 1 + 2 * epsilon
    root = 2 * value / (slope + tf.sqrt(slope**2 + 4 * epsilon * tf.abs(value)))
    return root * (tf.abs(root) + 2)


def max_mean_priority(td: TensorLike, mask: TensorLike, eta: float = 0.9) -> tf.Tensor:
    """The priority of each sequence, from its unmasked TD errors (Kapturowski et al. 2019).

        p = eta * max|td| + (1 - eta) * mean|td|

    `td` is [T, B, ...], `mask` [T, B] and the result [B]. A fully masked sequence gets 0.
    """
    errors = _float(td)
    real = _flag("mask", mask, errors)
    size = tf.abs(_keep(real, errors))
    axes = [0, *range(2, errors.shape.rank)]
    count = tf.reduce_sum(tf.cast(real, errors.dtype), axes)
    mean = tf.reduce_sum(size, axes) / tf.maximum(count, 1)
    return eta * tf.reduce_max(size, axes) + (1 - eta) * mean


def normalize_advantages(
    advantages: TensorLike, mask: TensorLike | None = None, epsilon: float = 1e-8
) -> tf.Tensor:
    """Standardizes over all unmasked entries, as is usual for PPO (Schulman et al. 2017).

        (A - mean(A)) / sqrt(var(A) + epsilon^2)

    The result has the shape of `advantages`, and `mask` covers its leading axes.
    """
    values = _float(advantages)
    real = _mask(mask, values)
    count = tf.maximum(tf.reduce_sum(tf.cast(real, values.dtype)), 1)
    # The mean of equal floats can round away from them, and the division would blow that up.
    # Measuring from one of the values makes a constant exactly 0.
    origin = tf.stop_gradient(tf.reduce_max(tf.where(real, values, values.dtype.min)))
    shifted = _keep(real, values - origin)
    centred = _keep(real, shifted - tf.reduce_sum(shifted) / count)
    return centred * tf.math.rsqrt(tf.reduce_sum(tf.square(centred)) / count + epsilon**2)


class _Segment:
    """The inputs of a state-value return, with zeros wherever they must not be read."""

    def __init__(
        self,
        reward: TensorLike,
        v_next: TensorLike,
        terminated: TensorLike,
        truncated: TensorLike,
        gamma: TensorLike,
        mask: TensorLike | None,
    ) -> None:
        values = _float(v_next)
        self.dtype = values.dtype
        self.real = _mask(mask, values)
        bootstraps = self.real & ~_flag("terminated", terminated, values)
        self.continues = bootstraps & ~_flag("truncated", truncated, values) & _ahead(self.real)
        self.v_next = _keep(bootstraps, values)
        self.discount = _keep(bootstraps, _float(gamma, self.dtype))
        _check_shape("gamma, once broadcast,", self.discount, values.shape)
        self.reward = self.read("reward", reward)

    def read(self, name: str, x: TensorLike) -> tf.Tensor:
        return _keep(self.real, _check_shape(name, _float(x, self.dtype), self.v_next.shape))


class _Window:
    """The inputs of an action-value return, with zeros wherever they must not be read.

    Attributes have n rows. Row k pairs the step at position k with `q`, `pi` and `v` at k+1.
    """

    def __init__(
        self,
        q: TensorLike,
        policy: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        terminated: TensorLike,
        truncated: TensorLike,
        gamma: TensorLike,
        mask: TensorLike | None,
        final_action: bool = False,
    ) -> None:
        values = _float(q)
        if values.shape[0] is not None and values.shape[0] < 2:
            raise ValueError(f"a window needs at least 2 positions, but q has shape {values.shape}")
        probabilities = _check_shape("policy", _float(policy, values.dtype), values.shape)
        actions = _check_shape("action", tf.cast(action, tf.int32), values.shape[:-1])
        rewards = _check_shape("reward", _float(reward, values.dtype), values.shape[:-1])
        self._like = rewards

        real = _mask(mask, rewards)
        terminal = _flag("terminated", terminated, rewards)
        cut = _flag("truncated", truncated, rewards)
        real &= tf.cumsum(tf.cast(real & (terminal | cut), tf.int32), exclusive=True) == 0
        bootstraps = (real & ~terminal)[:-1]
        self._acted = bootstraps & ((real[1:] | cut[:-1]) if final_action else real[1:])
        self._continues = bootstraps & real[1:] & _ahead(real[:-1])
        self._reward = _keep(real, rewards)[:-1]
        self._discount = _keep(bootstraps, self._per_position(gamma)[:-1])

        values = _keep(bootstraps[..., None], values[1:])
        probabilities = _keep(bootstraps[..., None], probabilities[1:])
        taken = _keep(self._acted, actions[1:])
        self.q = tf.gather(values, taken, batch_dims=taken.shape.rank)
        self.pi = tf.gather(probabilities, taken, batch_dims=taken.shape.rank)
        self.v = tf.reduce_sum(probabilities * values, axis=-1)

    def _per_position(self, x: TensorLike) -> tf.Tensor:
        return tf.broadcast_to(_float(x, self._like.dtype), tf.shape(self._like))

    def at_actions(self, x: TensorLike) -> tf.Tensor:
        """A parameter at positions 1..n, and 0 where no action was drawn."""
        return _keep(self._acted, self._per_position(x)[1:])

    def rho(self, mu: TensorLike | None) -> tf.Tensor:
        _require_behaviour("mu", mu)
        behaviour = _check_shape("mu", _float(mu, self._like.dtype), self._like.shape)[1:]
        # Zeros mean that mu was never stored. XLA drops assertions, so NaN has to say it.
        behaviour = tf.where(behaviour > 0, behaviour, float("nan"))
        return self.pi / tf.where(self._acted, behaviour, 1)

    def targets(self, c: tf.Tensor, backup: tf.Tensor) -> tf.Tensor:
        decay = self._discount * _keep(self._continues, c)
        return backward_scan(self._reward + self._discount * backup - decay * self.q, decay)


@tf.custom_gradient
def _loop_scan(
    a: tf.Tensor, b: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]]:
    zero = tf.zeros(tf.shape(a)[1:], a.dtype)
    result = tf.scan(lambda later, row: row[0] + row[1] * later, (a, b), zero, reverse=True)

    # The gradient is the same scan, run forwards. The automatic one keeps TensorLists, which
    # cannot leave a compiled function for a tape outside it.
    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        d_a = _loop_scan(tf.convert_to_tensor(upstream)[::-1], _ahead(b[::-1]))[::-1]
        return d_a, d_a * _ahead(result)

    return result, gradient


def _float(x: TensorLike, dtype: tf.DType | None = None) -> tf.Tensor:
    tensor = tf.convert_to_tensor(x, dtype_hint=dtype)
    return tf.cast(tensor, dtype or (tf.float64 if tensor.dtype == tf.float64 else tf.float32))


def _flag(name: str, flag: TensorLike, like: tf.Tensor) -> tf.Tensor:
    """Spreads a per-step flag over the trailing axes of `like`."""
    tensor = tf.cast(flag, tf.bool)
    _check_shape(name, tensor, like.shape[: tensor.shape.rank])
    trailing = (None,) * (like.shape.rank - tensor.shape.rank)
    return tf.broadcast_to(tensor[(..., *trailing)], tf.shape(like))


def _mask(mask: TensorLike | None, like: tf.Tensor) -> tf.Tensor:
    return tf.ones_like(like, tf.bool) if mask is None else _flag("mask", mask, like)


def _keep(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Selects, since 0 * NaN is NaN. Apply it before any product, or gradients pick up the NaN."""
    return tf.where(condition, x, tf.zeros((), x.dtype))


def _ahead(x: tf.Tensor, steps: int = 1) -> tf.Tensor:
    """Row t is x[t + steps], or zero past the end."""
    return tf.concat([x[steps:], tf.zeros_like(x[:steps])], axis=0)


def _check_shape(name: str, x: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Refuses mistakes like [T, B, 1] beside [T, B], which could broadcast without complaint."""
    if not x.shape.is_compatible_with(shape):
        raise ValueError(f"{name} has shape {x.shape}, but the other inputs call for {shape}")
    return x


def _require_behaviour(name: str, probabilities: TensorLike | None) -> None:
    if probabilities is None:
        raise ValueError(
            f"off-policy targets need behaviour probabilities: store them with each step and pass "
            f"them as `{name}`, or use an on-policy method or tree backup"
        )


def at_bootstrap(values: TensorLike, n_steps: TensorLike) -> tf.Tensor:
    """What each position of a time-major `SequenceBatch` bootstraps from.

        result[t, b] = values[t + n_steps[t, b], b]

    `values` is [T, B, ...], such as the observations or their values, and `n_steps` is [T, B].
    """
    values, n_steps = tf.convert_to_tensor(values), tf.cast(n_steps, tf.int32)
    size = tf.shape(n_steps)
    index = (tf.range(size[0])[:, None] + n_steps) * size[1] + tf.range(size[1])
    return tf.gather(tf.reshape(values, [-1, *values.shape[2:]]), index)
