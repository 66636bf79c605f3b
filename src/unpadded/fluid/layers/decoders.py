"""`dynamic_decode`, which runs a decoder over a padded batch in a `While` loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from unpadded.fluid.framework import default_main_program
from unpadded.fluid.layers import inputs as sources
from unpadded.fluid.layers.activations import log_softmax
from unpadded.fluid.layers.arithmetic import (
    elementwise_add,
    equal,
    increment,
    logical_and,
    logical_not,
    logical_or,
)
from unpadded.fluid.layers.arrays import array_write, create_array, tensor_array_to_tensor
from unpadded.fluid.layers.basics import assign, cast, shape
from unpadded.fluid.layers.beams import gather_tree
from unpadded.fluid.layers.indexing import gather_nd, topk
from unpadded.fluid.layers.loops import While, assign_all
from unpadded.fluid.layers.padded_rnn import RNNCell, swap_batch_and_time, where_rows
from unpadded.fluid.layers.reductions import reduce_all
from unpadded.fluid.layers.tensors import expand, reshape, stack, unsqueeze
from unpadded.fluid.layers.utils import flatten, map_structure
from unpadded.fluid.variable import Variable


class Decoder:
    def initialize(self, inits: Any) -> Any:
        """The first inputs, the first states, and which sequences have finished."""
        raise NotImplementedError

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> Any:
        """The outputs, the next states, the next inputs, and which sequences have finished."""
        raise NotImplementedError

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable) -> Any:
        return outputs, final_states


class BeamSearchDecoder(Decoder):
    """Its values are `[batch, beam, ...]`. The cell sees them as `[batch * beam, ...]`."""

    kinf = 1e9

    class OutputWrapper(NamedTuple):
        scores: Variable
        predicted_ids: Variable
        parent_ids: Variable

    class StateWrapper(NamedTuple):
        cell_states: Any
        log_probs: Variable
        finished: Variable
        lengths: Variable

    def __init__(
        self,
        cell: RNNCell,
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Callable[[Variable], Any] | None = None,
        output_fn: Callable[[Any], Variable] | None = None,
    ) -> None:
        self.cell, self.beam_size = cell, beam_size
        self.start_token, self.end_token = start_token, end_token
        self.embedding_fn, self.output_fn = embedding_fn, output_fn

    @staticmethod
    def tile_beam_merge_with_batch(x: Variable, beam_size: int) -> Variable:
        """Repeats each row, for a tensor that the cell takes besides its inputs and states."""
        sizes = shape(x)
        rest = [sizes[axis] if size < 0 else size for axis, size in enumerate(x.shape) if axis]
        return reshape(_for_each_beam(x, beam_size), [-1, *rest])

    def initialize(self, inits: Any) -> Any:
        like = flatten(inits)[0]
        self.batch_size = shape(like)[0]

        def filled(dtype: str, value: float) -> Variable:
            return sources.fill_constant_batch_size_like(like, [-1, self.beam_size], dtype, value)

        # The beams start alike, so only the first may be extended.
        first_only = assign(np.array([0] + [-self.kinf] * (self.beam_size - 1), "float32"))
        states = map_structure(lambda x: _for_each_beam(x, self.beam_size), inits)
        scores, finished = filled("float32", 0) + first_only, filled("bool", 0)
        state = self.StateWrapper(states, scores, finished, filled("int64", 0))
        return self._embedded(filled("int64", self.start_token)), state, finished

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> Any:
        merged = map_structure(self._merge_batch_beams, (inputs, states.cell_states))
        outputs, cell_states = map_structure(self._split_batch_beams, self.cell(*merged, **kwargs))
        logits = self.output_fn(outputs) if self.output_fn else outputs
        output, state = self._beam_search_step(time, logits, cell_states, states)
        return output, state, self._embedded(output.predicted_ids), state.finished

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable) -> Any:
        return gather_tree(outputs.predicted_ids, outputs.parent_ids), final_states

    # Programs override and call the methods below, so they have Paddle's names.

    def _beam_search_step(
        self, time: Variable, logits: Variable, next_cell_states: Any, beam_state: Any
    ) -> Any:
        words = self.vocab_size = logits.shape[-1]
        only_end = np.where(np.arange(words) == self.end_token, 0, -self.kinf)
        self.noend_mask_tensor = assign(only_end.astype("float32"))
        gains = self._mask_probs(log_softmax(logits), beam_state.finished)
        totals = elementwise_add(gains, beam_state.log_probs, axis=0)
        scores, places = topk(reshape(totals, [-1, self.beam_size * words]), self.beam_size)
        parents, ids = places // words, places % words
        cell_states, finished, lengths = map_structure(
            lambda x: self._gather(x, parents, self.batch_size),
            (next_cell_states, beam_state.finished, beam_state.lengths),
        )
        lengths = lengths + cast(logical_not(finished), lengths.dtype)
        finished = logical_or(finished, equal(ids, sources.full_like(ids, self.end_token)))
        state = self.StateWrapper(cell_states, scores, finished, lengths)
        return self.OutputWrapper(scores, ids, parents), state

    def _mask_probs(self, probs: Variable, finished: Variable) -> Variable:
        """A finished beam can only add the end token, at no cost."""
        only_end = sources.zeros_like(probs) + self.noend_mask_tensor
        return where_rows(cast(finished, probs.dtype), only_end, probs)

    def _gather(self, x: Variable, indices: Variable, batch_size: Variable) -> Variable:
        rows = _for_each_beam(sources.range(0, batch_size, 1, indices.dtype), self.beam_size)
        return gather_nd(x, stack([rows, indices], 2))

    def _split_batch_beams(self, x: Variable) -> Variable:
        return reshape(x, [-1, self.beam_size, *x.shape[1:]])

    def _merge_batch_beams(self, x: Variable) -> Variable:
        return reshape(x, [-1, *x.shape[2:]])

    def _embedded(self, ids: Variable) -> Any:
        return self.embedding_fn(ids) if self.embedding_fn else ids


def _for_each_beam(x: Variable, beam_size: int) -> Variable:
    return expand(unsqueeze(x, 1), [1, beam_size, *[1] * (len(x.shape) - 1)])


def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: int | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Steps until all have finished, or as in Paddle, `max_step_num + 1` times.

    Returns the outputs and the final states, and with `return_length`, the number of steps of each.
    """
    program = default_main_program()
    outside = program.current_block()
    inputs, states, finished = map_structure(assign, decoder.initialize(inits))
    time, lengths = sources.zeros([1], "int64"), cast(sources.zeros_like(finished), "int64")
    going = logical_not(reduce_all(finished))

    def kept(old: Variable, new: Variable) -> Variable:
        kind = old.dtype if old.dtype.is_floating_point else "int64"
        return cast(where_rows(*(cast(x, kind) for x in (finished, old, new))), old.dtype)

    with While(going).block():
        outputs, next_states, next_inputs, ended = decoder.step(time, inputs, states, **kwargs)
        if impute_finished:
            next_states = map_structure(kept, states, next_states)
        with program.inside(outside):
            arrays = map_structure(lambda x: create_array(x.dtype), outputs)
        map_structure(lambda x, array: array_write(x, time, array), outputs, arrays)
        longer = lengths + cast(logical_not(finished), "int64")
        assign_all(
            (next_inputs, next_states, logical_or(ended, finished), longer),
            (inputs, states, finished, lengths),
        )
        increment(time)
        logical_not(reduce_all(finished), going)
        if max_step_num is not None:
            logical_and(going, time <= max_step_num, going)
    outputs = map_structure(lambda a: tensor_array_to_tensor(a, 0, use_stack=True)[0], arrays)
    with suppress(NotImplementedError):
        outputs, states = decoder.finalize(outputs, states, lengths)
    if not output_time_major:
        outputs = map_structure(swap_batch_and_time, outputs)
    return (outputs, states, lengths) if return_length else (outputs, states)
