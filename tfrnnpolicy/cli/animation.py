"""One episode as a GIF."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.evaluation.evaluate import evaluate

_HEADLESS = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
_MOST_FRAMES = 1000
_SHORTEST_FRAME_MS = 20  # browsers slow faster GIFs down


def save_animation(policy: Any, make: Callable[..., gym.Env[Any, Any]], path: Path, **options: Any) -> None:
    """Plays one episode, with `evaluate`'s `options`, and saves its first frames."""
    if path.suffix.lower() != ".gif":
        raise ValueError(f"--animation: expected a name that ends in .gif, got {str(path)!r}.")
    images = checks.require("PIL.Image", "plot", "An animation")
    # Many envs draw with pygame, which greets, and complains where there is no screen or sound card.
    for name, value in _HEADLESS.items():
        os.environ.setdefault(name, value)
    with make() as env:
        if "rgb_array" not in env.metadata.get("render_modes", []):
            raise ValueError(
                f"--animation: {type(env.unwrapped).__name__} cannot be drawn, since its render modes lack "
                "'rgb_array'. Leave the option out."
            )
    with _Filmed(make(render_mode="rgb_array"), images) as env:
        evaluate(policy, env, 1, verbose=0, **options)
    first, *others = env.frames
    duration = max(1000 / (env.metadata.get("render_fps") or 10), _SHORTEST_FRAME_MS)
    with files.staged(path) as draft:
        first.save(draft, save_all=True, append_images=others, duration=duration, loop=0)


class _Filmed(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the picture before the first step and after each one, so not that of the reset that follows."""

    def __init__(self, env: gym.Env[Any, Any], images: Any):
        super().__init__(env)
        self.images, self.frames = images, list[Any]()

    def step(self, action: Any) -> Any:
        if not self.frames:
            self._shoot()
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        if len(self.frames) < _MOST_FRAMES:
            image = self.images.fromarray(self.env.render())
            self.frames.append(image.quantize(method=self.images.Quantize.FASTOCTREE))
