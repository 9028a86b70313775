"""The time loop of the recurrent cores, forwards and backwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.tensors import Tensor

# (the step's projected input, the projected output of the step before or None, state) -> next state
Cell = Callable[[Tensor, Tensor, Tensor], Tensor]


def time_major(tensor: Tensor) -> Tensor:
    """Swaps the batch and time axes."""
    size, steps, *rest = tensors.shape(tensor)
    if tensors.is_one(size) or tensors.is_one(steps):
        return tf.reshape(tensor, [steps, size, *rest])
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
    cell: Cell, inputs: Tensor, state: Tensor, is_first: Tensor, mask: Tensor, kernel: Tensor = None
) -> Tensor:
    """Runs `state = cell(input, state[:, :H] @ kernel, state)` over time, from zeros at each episode's start.

    The backward pass is written out. It differentiates `cell` itself, so each core's mathematics is defined
    once, but it leaves one matmul in the loop and finds the kernel's gradient with a single one after it.

    Args:
        cell: Elementwise, and without weights of its own.
        inputs: `[T, B, G]`, already projected.
        state: `[B, S]`.
        is_first: `[T, B]`.
        mask: `[T, B]`.
        kernel: `[H, G']`, or None for a recurrence without a matmul.

    Returns:
        The state after each step, `[T, B, S]`.
    """
    kept, real = tf.expand_dims(~(is_first & mask), -1), tf.expand_dims(mask, -1)
    kernels = [] if kernel is None else [tf.convert_to_tensor(kernel)]

    def forward(inputs: Tensor, state: Tensor, *kernels: Tensor) -> list[Tensor]:
        def advance(state: Tensor, inputs: Tensor, kept: Tensor, real: Tensor) -> tuple[Tensor, list[Tensor]]:
            before = tf.where(kept, state, 0.0)
            projected = [before[:, : kernel.shape[0]] @ kernel for kernel in kernels]
            state = tf.where(real, cell(inputs, projected[0] if projected else None, before), state)
            return state, [state, *projected]

        return scan(advance, state, [inputs, kept, real])[1]

    @tf.custom_gradient
    def run(inputs: Tensor, state: Tensor, *kernels: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        states, *projections = forward(inputs, state, *kernels)

        def backward(upstream: Tensor) -> list[Tensor]:
            befores = tf.where(kept, tf.concat([state[None], states[:-1]], 0), 0.0)
            return _backward(
                cell, tf.convert_to_tensor(upstream), inputs, befores, kept, real, projections, kernels
            )

        return states, backward

    if tensors.is_one(tensors.shape(inputs)[0]):
        return forward(inputs, state, *kernels)[0]
    return run(inputs, state, *kernels)


def _backward(
    cell: Cell,
    upstream: Tensor,
    inputs: Tensor,
    befores: Tensor,
    kept: Tensor,
    real: Tensor,
    projections: Sequence[Tensor],
    kernels: Sequence[Tensor],
) -> list[Tensor]:
    """Gradients for the inputs, the starting state and the kernel."""
    transposed = [tf.transpose(kernel) for kernel in kernels]

    def retreat(later: Tensor, *step: Tensor) -> tuple[Tensor, list[Tensor]]:
        upstream, kept, real, inputs, before, *projected = step
        total, sources = later + upstream, [inputs, before, *projected]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            after = cell(inputs, projected[0] if projected else None, before)
        d_inputs, d_before, *d_projected = tape.gradient(after, sources, tf.where(real, total, 0.0))
        for gradient, matrix in zip(d_projected, transposed):
            d_before += tensors.resize(gradient @ matrix, 1, before.shape[1])
        return tf.where(real, tf.where(kept, d_before, 0.0), total), [d_inputs, *d_projected]

    upstream = tf.ensure_shape(upstream, befores.shape)
    steps = [upstream, kept, real, inputs, befores, *projections]
    d_state, (d_inputs, *d_projections) = scan(retreat, tf.zeros_like(befores[0]), steps, reverse=True)
    d_kernels = [
        tf.matmul(
            tensors.merge_axes(befores[..., : kernel.shape[0]]),
            tensors.merge_axes(gradient),
            transpose_a=True,
        )
        for kernel, gradient in zip(kernels, d_projections)
    ]
    return [d_inputs, d_state, *d_kernels]
