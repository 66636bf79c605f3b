"""`jit` of a `lax.scan`, on inputs that lie a sequence after another, as ours do."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers import narrow_steps
from benchmarks.peers.problem import Answer
from benchmarks.timing import Effort, race


def solve(problem: Any, mode: str, effort: Effort, threads: int) -> Answer:
    """The result is the ys, or in training the gradient of their sum for the first input."""
    jax.config.update("jax_platforms", "cpu")
    step, (xs, init) = partial(getattr(narrow_steps, problem[0]), jnp), jax.device_put(problem[1:])

    def outputs(xs: Any, init: Any) -> jax.Array:
        by_step = tuple(x.swapaxes(0, 1) for x in xs)
        return jax.lax.scan(lambda state, x: step(x, state)[::-1], init, by_step)[1].swapaxes(0, 1)

    def train(xs: Any, init: Any) -> Any:
        """With the ys too, or JAX would leave out the forward pass of a linear step."""
        ys, backward = jax.vjp(lambda xs: outputs(xs, init), xs)
        return backward(jnp.ones_like(ys)), ys

    function = jax.jit(train if mode == "training" else outputs)
    seconds = race({mode: lambda: jax.block_until_ready(function(xs, init))}, effort)[mode]
    return Answer(seconds, np.asarray(jax.tree.leaves(function(xs, init))[0]))
