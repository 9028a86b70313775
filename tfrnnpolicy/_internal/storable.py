"""Keras saving and loading that cannot lose a file or half-change a model."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfrnnpolicy._internal import files, framework, versions
from tfrnnpolicy._internal.cluster import Cluster

# HDF5 ignores what follows its own end. There a weights file has this mark, a JSON list and a SHA-256.
_MARK = b"\ntfrnnpolicy weights\n"
_DIGEST_BYTES = 32


class Storable(keras.Model):
    """A model whose config carries a format version, and whose files appear whole or not at all."""

    def __init__(self, name: str | None = None):
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"tfrnnpolicy is written in TensorFlow, and Keras' backend is {keras.backend.backend()!r}. "
                "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
            )
        super().__init__(name=name)

    def save(self, filepath: files.PathLike, overwrite: bool = True, **options: Any) -> None:
        """Writes a `.keras` file, which `keras.saving.load_model` opens once tfrnnpolicy is imported."""
        if not os.fspath(filepath).endswith(".keras"):
            raise ValueError(
                f"`filepath` must end in .keras, got {os.fspath(filepath)!r}. "
                "For a SavedModel, use `policy.export`."
            )
        save = super().save
        if options:
            self._write(filepath, overwrite, lambda draft: save(str(draft), **options))
        else:
            self._write(filepath, overwrite, lambda draft: draft.write_bytes(framework.model_file(self)))

    def save_weights(
        self, filepath: files.PathLike, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """Writes a `.weights.h5` file, with a checksum."""
        if max_shard_size is not None:
            raise ValueError(
                "`max_shard_size` is not supported, since several files cannot be replaced in one step and a "
                "crash could mix old shards with new. Leave it out."
            )
        if not os.fspath(filepath).endswith(".weights.h5"):
            raise ValueError(f"`filepath` must end in .weights.h5, got {os.fspath(filepath)!r}.")

        def write(draft: Path) -> None:
            content = framework.weights_file(self) + _MARK + json.dumps(self._key_order()).encode()
            draft.write_bytes(content + hashlib.sha256(content).digest())

        self._write(filepath, overwrite, write)

    def load_weights(self, filepath: files.PathLike, skip_mismatch: bool = False, **options: Any) -> None:
        """Loads weights. If the file is damaged or does not fit, nothing changes."""
        path = files.local_path(filepath)
        if path.name.endswith(".weights.h5"):
            self._check_weights_file(path)
        optimizer = getattr(self, "optimizer", None)
        with all_or_nothing(self, optimizer.variables if optimizer else []):
            super().load_weights(str(path), skip_mismatch, **options)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets what `get_weights` gave, in this release or an earlier one."""
        with all_or_nothing(self):
            for version in range(versions.FORMAT_VERSION, 0, -1):
                stored = versions.weights_in_version(self, version)
                if len(stored) == len(weights) < len(self.weights):
                    for weight, value in zip(stored, weights):
                        weight.assign(value)
                    versions.behave_as_version(self, version)
                    return
            super().set_weights(weights)

    def quantize(self, *_: Any, **__: Any) -> None:
        """Not supported: the cores compute with their float32 weights directly."""
        raise NotImplementedError(
            "`quantize` does not apply. For a small, fast model, use `policy.export(path, format='litert')`."
        )

    def get_config(self) -> dict[str, Any]:
        return {"format_version": versions.FORMAT_VERSION, "name": self.name}

    @classmethod
    def _checked_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of `config` without its version, if that is one this release reads."""
        config = dict(config)
        version = config.pop("format_version", None)
        files.check_format_version(f"The stored {cls.__name__}", version, versions.FORMAT_VERSION)
        return config

    def _key_order(self) -> list[str]:
        """The names of the inputs and outputs whose weights are stored by position."""
        raise NotImplementedError

    def _write(self, filepath: files.PathLike, overwrite: bool, write: Callable[[Path], object]) -> None:
        path = files.local_path(filepath)
        if not Cluster(self.distribute_strategy).is_chief:
            return
        if not overwrite and path.exists():
            raise FileExistsError(f"{path} exists. Pass `overwrite=True` to replace it.")
        with files.staged(path) as draft:
            write(draft)

    def _check_weights_file(self, path: Path) -> None:
        content = path.read_bytes()
        if _MARK not in content:
            return  # version 1, or written by Keras itself
        content, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() != digest:
            raise ValueError(f"{path} is damaged: it does not match its checksum. Copy or save it again.")
        theirs, ours = json.loads(content.rpartition(_MARK)[2]), self._key_order()
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise ValueError(
                f"{path} is of a policy whose spaces list their keys as {theirs}, and this one has {ours}. "
                "Build the policy with its keys in the file's order."
            )


@contextlib.contextmanager
def all_or_nothing(model: keras.layers.Layer, others: Sequence[keras.Variable] = ()) -> Iterator[None]:
    """For a block that assigns a model's weights, and perhaps `others`. If it fails, they are put back."""
    variables = [*model.weights, *others]
    before = [variable.numpy() for variable in variables]
    try:
        yield
    except BaseException:
        for variable, value in zip(variables, before):
            variable.assign(value)
        raise
    finally:
        refresh_constants(model)


def refresh_constants(model: keras.layers.Layer) -> None:
    """Some layers, such as `Normalization`, compute with constants that they derive from their weights."""
    for layer in framework.sublayers(model):
        if layer.weights and hasattr(layer, "finalize_state"):
            layer.finalize_state()
