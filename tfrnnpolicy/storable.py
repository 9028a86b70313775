"""Keras saving and loading that cannot lose a file or half-change a model."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tfrnnpolicy import files
from tfrnnpolicy.cluster import Cluster

FORMAT_VERSION = 1


class Storable(keras.Model):
    """A model whose config carries a format version, and whose files appear whole or not at all."""

    def save(self, filepath: files.PathLike, overwrite: bool = True, **options: Any) -> None:
        """Writes a `.keras` file, which `keras.saving.load_model` opens once tfrnnpolicy is imported."""
        if not os.fspath(filepath).endswith(".keras"):
            raise ValueError(
                f"`filepath` must end in .keras, got {os.fspath(filepath)!r}. "
                "For a SavedModel, use `policy.export`."
            )
        self._write(filepath, overwrite, functools.partial(super().save, **options))

    def save_weights(self, filepath: files.PathLike, overwrite: bool = True) -> None:
        """Writes a `.weights.h5` file."""
        self._write(filepath, overwrite, super().save_weights)

    def load_weights(self, filepath: files.PathLike, skip_mismatch: bool = False, **options: Any) -> None:
        """Loads weights. If the file does not fit, nothing changes."""
        optimizer = getattr(self, "optimizer", None)
        with all_or_nothing([*self.weights, *(optimizer.variables if optimizer else [])]):
            super().load_weights(os.fspath(filepath), skip_mismatch, **options)

    def _write(self, path: files.PathLike, overwrite: bool, write: Callable[[str], None]) -> None:
        if not Cluster(self.distribute_strategy).is_chief:
            return
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{os.fspath(path)} exists. Pass `overwrite=True` to replace it.")
        with files.staged(path) as draft:
            write(str(draft))

    def get_config(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "name": self.name}

    @classmethod
    def _checked_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of `config` without its version, if that is one this release reads."""
        config = dict(config)
        files.check_format_version(
            f"The stored {cls.__name__}", config.pop("format_version", None), FORMAT_VERSION
        )
        return config


@contextlib.contextmanager
def all_or_nothing(variables: Sequence[Any]) -> Iterator[None]:
    """Puts the variables' values back if the block fails."""
    before = [variable.numpy() for variable in variables]
    try:
        yield
    except BaseException:
        for variable, value in zip(variables, before):
            variable.assign(value)
        raise
