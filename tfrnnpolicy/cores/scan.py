"""The time loop of the recurrent cores, forwards and backwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor

State = Sequence[Tensor]
# (the step's projected input or None, the projected output of the step before or None, state) -> next state
Cell = Callable[[Tensor, Tensor, State], State]


def time_major(tensor: Tensor) -> Tensor:
    """Swaps the batch and time axes."""
    size, steps, *rest = tensors.shape(tensor)
    if tensors.is_one(size) or tensors.is_one(steps):
        return tensors.reshape(tensor, [steps, size, *rest])
    return tf.transpose(tensor, [1, 0, *range(2, len(tensor.shape))])


def scan(
    body: Callable[..., tuple[Any, list[Tensor]]],
    carry: Any,
    inputs: Sequence[Tensor],
    *,
    reverse: bool = False,
) -> tuple[Any, list[Tensor]]:
    """Runs `body(carry, *step) -> (carry, outputs)` along the first axis of `inputs`, and stacks the outputs.

    A single step makes no loop, so that acting graphs convert to every export format.
    """
    steps = tensors.shape(inputs[0])[0]
    if tensors.is_one(steps):
        carry, outputs = body(carry, *(tf.squeeze(array, 0) for array in inputs))
        return carry, [tf.expand_dims(output, 0) for output in outputs]
    # Only the shapes of this call are used, so it is pruned from a graph.
    _, samples = body(carry, *(array[0] for array in inputs))
    stacks = [tf.TensorArray(sample.dtype, steps, element_shape=sample.shape) for sample in samples]

    def iterate(count: Tensor, carry: Any, stacks: list[Any]) -> tuple[Tensor, Any, list[Any]]:
        time = steps - 1 - count if reverse else count
        following, outputs = body(carry, *(array[time] for array in inputs))
        following = tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), following, carry)
        return count + 1, following, [stack.write(time, output) for stack, output in zip(stacks, outputs)]

    _, carry, stacks = tf.while_loop(
        lambda count, *_: count < steps, iterate, (0, carry, stacks), maximum_iterations=steps
    )
    return carry, [stack.stack() for stack in stacks]


def recur(
    cell: Cell, inputs: Tensor, state: State, is_first: Tensor, mask: Tensor, kernel: Tensor = None
) -> State:
    """Runs `state = cell(input, state[0] @ kernel, state)` over time, from zeros at each episode's start.

    The backward pass is written out. It differentiates `cell` itself, so each core's mathematics is defined
    once, but it leaves one matmul in the loop and finds the kernel's gradient with a single one after it.

    Args:
        cell: Elementwise, and without weights of its own.
        inputs: `[T, B, G]`, already projected.
        state: Parts `[B, H]`.
        is_first: `[T, B]`.
        mask: `[T, B]`.
        kernel: `[H, G']`, or None for a recurrence without a matmul. If it is `[H + G, G']`, it projects the
            inputs too, and the cell gets None in their place.

    Returns:
        Each part of the state after each step, `[T, B, H]`.
    """
    kept, real, parts = tf.expand_dims(~(is_first & mask), -1), tf.expand_dims(mask, -1), len(state)
    kernels = [] if kernel is None else [tf.convert_to_tensor(kernel)]
    is_joint = kernel is not None and kernel.shape[0] > state[0].shape[1]

    def forward(inputs: Tensor, state: State, kernels: Sequence[Tensor]) -> list[Tensor]:
        def advance(state: State, inputs: Tensor, kept: Tensor, real: Tensor) -> tuple[State, list[Tensor]]:
            before = [tf.where(kept, part, 0.0) for part in state]
            multiplied = tf.concat([before[0], inputs], -1) if is_joint else before[0]
            projected = [multiplied @ kernel for kernel in kernels]
            after = cell(None if is_joint else inputs, projected[0] if projected else None, before)
            after = [tf.where(real, new, old) for new, old in zip(after, before)]
            return after, [*after, *projected]

        return scan(advance, list(state), [inputs, kept, real])[1]

    @tf.custom_gradient
    def run(inputs: Tensor, *others: Tensor) -> tuple[State, Callable[..., Any]]:
        state, kernels = others[:parts], others[parts:]
        stacks = forward(inputs, state, kernels)

        def backward(*upstream: Tensor) -> list[Tensor]:
            befores = [
                tf.where(kept, tf.concat([first[None], rest[:-1]], 0), 0.0)
                for first, rest in zip(state, stacks)
            ]
            units = befores[0].shape[-1]
            given = [None if is_joint else inputs, stacks[parts] if kernels else None]
            recurrent = [kernel[:units] for kernel in kernels]
            d_state, d_steps = _backward(cell, upstream, befores, kept, real, given, recurrent)
            if not kernels:
                return [d_steps[0], *d_state]
            d_inputs, d_projected = d_steps[0], tensors.merge_axes(d_steps[-1])
            multiplied = befores[0]
            if is_joint:
                d_inputs = tf.matmul(d_projected, kernels[0][units:], transpose_b=True)
                d_inputs = tf.reshape(d_inputs, tensors.shape(inputs))
                multiplied = tf.concat([multiplied, inputs], -1)
            return [
                d_inputs,
                *d_state,
                tf.matmul(tensors.merge_axes(multiplied), d_projected, transpose_a=True),
            ]

        return stacks[:parts], backward

    if tensors.is_one(tensors.shape(inputs)[0]):
        return forward(inputs, state, kernels)[:parts]
    return run(inputs, *state, *kernels)


def _backward(
    cell: Cell,
    upstream: State,
    befores: State,
    kept: Tensor,
    real: Tensor,
    given: Sequence[Tensor],
    kernels: Sequence[Tensor],
) -> tuple[State, list[Tensor]]:
    """Gradients for the starting state, and for those of the cell's first two arguments that are `given`."""
    parts, transposed = len(befores), [tf.transpose(kernel) for kernel in kernels]

    def retreat(later: State, *step: Tensor) -> tuple[State, list[Tensor]]:
        before, (kept, real, *arguments) = step[:parts], step[2 * parts :]
        totals = [carried + own for carried, own in zip(later, step[parts : 2 * parts])]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([before, arguments])
            inputs = None if given[0] is None else arguments[0]
            after = cell(inputs, None if given[1] is None else arguments[-1], before)
        seeds = [tf.where(real, total, 0.0) for total in totals]
        d_before, d_step = tape.gradient(after, [list(before), arguments], seeds, "zero")
        for matrix in transposed:
            d_before[0] += d_step[-1] @ matrix
        earlier = [tf.where(kept, tf.where(real, d, total), 0.0) for d, total in zip(d_before, totals)]
        # Where the cell only adds the two, they have one gradient, which is stacked once.
        return earlier, d_step[:1] if d_step[0] is d_step[-1] else d_step

    upstream = [tf.ensure_shape(tf.convert_to_tensor(d), part.shape) for d, part in zip(upstream, befores)]
    zeros = [tf.zeros_like(part[0]) for part in befores]
    saved = [tensor for tensor in given if tensor is not None]
    return scan(retreat, zeros, [*befores, *upstream, kept, real, *saved], reverse=True)
