"""Running a live network as if it were an export."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import shapes
from tfrnnpolicy._internal.compiled import Argument
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.export.graph import tensor_spec
from tfrnnpolicy.export.runtime import Runner
from tfrnnpolicy.export.signature import GREEDY, SAMPLE, Call, Signature
from tfrnnpolicy.export.step import served_step, signature_of
from tfrnnpolicy.network.acting import Acting


def live_runner(acting: Acting) -> Runner:
    """Serves a network as its export would, but always with its present weights."""
    net = acting.net

    def prepare(found: Signature) -> Call:
        specs = {"arrays": tuple(map(tensor_spec, found.inputs.ports))}

        def step(argument: Argument) -> Tree:
            inputs = found.inputs.unflatten(argument["arrays"])
            return tuple(found.outputs.flatten(served_step(net, inputs)))

        def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
            compiled = acting.for_any_shape(found.name, step, lambda _: specs)
            return [tensor.numpy() for tensor in compiled({"arrays": tuple(arrays)})]

        return shapes.rounding(call)

    signatures = [signature_of(net, name) for name in (GREEDY, SAMPLE)]
    return Runner("live", net.interface.without_critic(), signatures, prepare, {})
