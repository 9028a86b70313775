"""The table that `Policy.summary` prints."""

from __future__ import annotations

import textwrap

import keras
import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.encoders.images import picture_axes
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.spaces.spec import Leaf, describe, leaves


def summarize(net: Network, title: str, line_length: int | None = None) -> str:
    """The inputs, the state and each part's trainable weights."""
    interface = net.interface
    others = [name for name in interface.input_names if name not in ("observations", "is_first")]
    rows = [("observation", describe(interface.observation))]
    rows += [("CNN over", picture) for picture in _pictures(net)]
    rows += [
        ("other inputs", ", ".join(others) or "none"),
        ("action", describe(interface.action)),
        *(("bounds", _bounds(leaf)) for leaf in leaves(interface.action) if not leaf.discrete),
        ("state", f"{net.state_size:,} floats of memory for each episode"),
    ]
    parts: dict[str, list[keras.layers.Layer | None]] = {}
    for tower in filter(None, (net.actor, net.critic)):
        core = getattr(tower.core, "cell", tower.core)
        parts[f"{tower.name} encoder"] = [
            tower.encoder,
            tower.item_encoder,
            *tower.list_encoders,
            *tower.hidden,
        ]
        parts[f"{tower.name} {type(core).__name__ if core else 'memory'}"] = [core]
    parts |= {"action head": [net.action_head], "value head": [net.value_head], "total": [net]}
    for name, layers in parts.items():
        weights = {id(w): w for layer in filter(None, layers) for w in layer.trainable_weights}.values()
        rows.append((name, f"{sum(weight.numpy().size for weight in weights):,} weights"))
    width = max(len(name) for name, _ in rows)
    lines = [title, *(f"  {name:<{width}}  {text}" for name, text in rows)]
    if line_length:
        lines = [textwrap.fill(line, line_length, subsequent_indent=" " * (width + 4)) for line in lines]
    return "\n".join(lines)


def _bounds(leaf: Leaf) -> str:
    """Such as "action: 0 to 1000", with a list for a bound that differs between the entries."""

    def shown(bound: np.ndarray) -> str:
        numbers = [f"{number:g}" for number in np.ravel(bound)]
        return numbers[0] if len(set(numbers)) == 1 else textwrap.shorten(f"[{', '.join(numbers)}]", 60)

    return f"{leaf.name}: {shown(leaf.space.low)} to {shown(leaf.space.high)}"


def _pictures(net: Network) -> list[str]:
    found = []
    for leaf in leaves(net.interface.observation):
        axes = picture_axes(leaf, net.architecture.style.convolve_frames)
        if axes and not net.has_own_encoder(leaf):
            height, width = (leaf.shape[axis] for axis in axes)
            channels = counted(leaf.size // (height * width), "channel")
            found.append(f"{leaf.name}: {height} x {width}, {channels}")
    return found
