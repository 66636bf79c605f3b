"""Steps with a few numbers of state. `xp` is torch or JAX's NumPy."""

from typing import Any

HIDDEN_STATES = 4


def catchment(xp: Any, x: Any, state: Any) -> Any:
    """Snow and soil water, as in the bucket models of hydrology."""
    (rain, warmth), (snow, soil) = x, state
    melt = xp.minimum(snow, 3 * xp.clip(warmth, 0, None))
    water = xp.where(warmth > 0, rain, 0.0) + melt
    runoff = water * xp.clip(soil / 300, 1e-3, 1) ** 2.3
    return runoff, (snow + xp.where(warmth > 0, 0.0, rain) - melt, 0.98 * (soil + water - runoff))


def advantage(xp: Any, x: Any, state: Any) -> Any:
    """Generalised advantage estimation."""
    (reward, value), (total, later) = x, state
    total = reward + 0.99 * later - value + 0.94 * total
    return total, (total, value)


def hidden_markov(xp: Any, x: Any, state: Any) -> Any:
    """The scaled forward algorithm, for a chain that stays put or else jumps anywhere."""
    (log_likelihoods,), (belief,) = x, state
    transitions = 0.8 * xp.eye(HIDDEN_STATES) + 0.2 / HIDDEN_STATES
    belief = belief @ transitions * xp.exp(log_likelihoods)
    evidence = belief.sum(1)
    return xp.log(evidence), (belief / evidence[:, None],)
