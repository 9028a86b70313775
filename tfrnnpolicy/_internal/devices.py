"""Where work runs: on the device that holds the weights."""

from __future__ import annotations

import contextlib

import keras
import tensorflow as tf

HOST = "/device:CPU:0"


def of(layer: keras.layers.Layer) -> str | None:
    """The device of a layer's weights, or None where the machine has only the host to choose from."""
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        return None
    return layer.weights[0].value.device


def is_host(device: str | None) -> bool:
    """Whether a device from `of` shares its memory with NumPy."""
    return device is None or tf.DeviceSpec.from_string(device).device_type == "CPU"


def scope(device: str | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if device is None else tf.device(device)
