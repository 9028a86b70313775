"""The way to keep an attribute of a layer out of Keras' sight."""

from __future__ import annotations

from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Untracked(Generic[_Value]):
    """Holds `value`. Keras would wrap a bare list or dict, and count the layers in it as the owner's.

    Give the value out through a method, never a property: Keras reads properties when it saves weights.
    """

    def __init__(self, value: _Value):
        self.value = value
