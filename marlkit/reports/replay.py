"""Episodes as pictures: a GIF, or frames for a page."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from marlkit.core.actions import Actions, greedy_actions
from marlkit.core.env import Frame
from marlkit.core.errors import MarlkitError
from marlkit.core.files import write_atomically
from marlkit.core.policy import Policy
from marlkit.envs.copies import AnyParallelEnv, PettingZooCopies
from marlkit.envs.names import make_env
from marlkit.envs.opening import Copies, EnvLike, open_env
from marlkit.learning.playing import play
from marlkit.smoothing.certificates import EpisodeCertificate

STEP_MS, LAST_FRAME_MS = 250, 1500
LARGEST_SIDE, MARGIN, COLOURS = 640, 48, 128
NO_PICTURE = 'The environment gives no picture. It needs render_mode="rgb_array".'


@dataclass(frozen=True)
class Still:
    step: int
    earned: float
    png: bytes


def record_stills(policy: Policy, env: EnvLike, seed: int, most: int) -> list[Still]:
    """A greedy episode, with its last step. A long one is shown every second step, or fourth."""
    kept: list[tuple[int, float, Image.Image]] = []
    step, stride, earned = -1, 1, 0.0

    def watch(copies: NDArray[np.int64], actions: Actions | None, frame: Frame) -> None:
        nonlocal step, stride, earned
        step, earned = step + 1, earned + float(frame.rewards.sum())
        if step % stride == 0 or frame.terminated[0] or frame.truncated[0]:
            if len(kept) >= most:
                kept[:], stride = kept[::2], 2 * stride
            picture = (
                team.envs[0].render() if isinstance(team, PettingZooCopies) else team.render(0)
            )
            kept.append((step, earned, _image(picture)))

    source = env.env if isinstance(env, Copies) else env
    if isinstance(source, str):
        source = partial(_drawing, source)
    with open_env(Copies(source, copies=1, workers=0)) as (team, _):
        play(team, policy.fitted_to(team.spec), np.array([seed]), greedy_actions, watch=watch)
    box = _without_blank_edges([image for _, _, image in kept])
    return [Still(step, earned, _png(image.crop(box))) for step, earned, image in kept]


def _drawing(name: str) -> AnyParallelEnv:
    try:
        return make_env(name, render_mode="rgb_array")
    except MarlkitError as error:
        raise MarlkitError(NO_PICTURE) from error


def _image(picture: object) -> Image.Image:
    if not isinstance(picture, np.ndarray):
        raise MarlkitError(NO_PICTURE)
    image = Image.fromarray(picture).convert("RGB")
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return image


def _without_blank_edges(images: Sequence[Image.Image]) -> tuple[int, int, int, int]:
    """A battle fills little of its map. Only rows and columns of one lasting colour are cut."""
    first = np.asarray(images[0])
    moves = np.any([(np.asarray(image) != first).any(-1) for image in images], 0)
    left, top, (right, bottom) = 0, 0, images[0].size

    def is_blank(rows: slice | int, columns: slice | int) -> bool:
        line = first[rows, columns]
        return not moves[rows, columns].any() and bool((line == line[0]).all())

    while moves.any():
        rows, columns = slice(top, bottom), slice(left, right)
        cuts = [is_blank(rows, left), is_blank(top, columns)]
        cuts += [is_blank(rows, right - 1), is_blank(bottom - 1, columns)]
        if not any(cuts):
            break
        left, top, right, bottom = left + cuts[0], top + cuts[1], right - cuts[2], bottom - cuts[3]
    padded = np.array([left, top, right, bottom]) + MARGIN * np.array([-1, -1, 1, 1])
    return tuple(padded.clip(0, images[0].size * 2).tolist())


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(file, "PNG")
    return file.getvalue()


def save_replay(certificate: EpisodeCertificate, env: AnyParallelEnv, path: Path) -> None:
    """Play the certificate's actions again in `env`, whose `render_mode` is "rgb_array"."""
    env.reset(seed=certificate.env_seed)
    frames = [np.array(env.render())]
    for step in certificate.steps:
        env.step(step.actions)
        frames.append(np.array(env.render()))
    first, *rest = map(Image.fromarray, frames)
    gif = io.BytesIO()
    durations = [STEP_MS] * len(rest) + [LAST_FRAME_MS]
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    write_atomically(path, gif.getvalue())
