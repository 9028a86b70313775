"""Running a live network as if it were an export."""

from __future__ import annotations

from tfrnnpolicy._internal.compiled import Argument
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.export.runtime import Runner
from tfrnnpolicy.export.signature import GREEDY, SAMPLE, Call, Signature
from tfrnnpolicy.export.step import served_step, signature_of
from tfrnnpolicy.network.acting import Acting


def live_runner(acting: Acting) -> Runner:
    """Serves a network as its export would, but always with its present weights."""
    net = acting.net

    def prepare(found: Signature) -> Call:
        def step(inputs: Argument) -> Tree:
            return tuple(found.outputs.flatten(served_step(net, inputs, found.outputs.tree)))

        return lambda arrays: acting.run(found.name, step, found.inputs.unflatten(arrays))

    signatures = [signature_of(net, name) for name in (GREEDY, SAMPLE)]
    runner = Runner("live", net.interface.without_critic(), signatures, prepare, {})
    runner.familiar_ranges = net.normalizer.familiar_ranges
    return runner
