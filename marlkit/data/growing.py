"""A dataset's folder that grows during a recording, and loads at every moment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from marlkit.core.episodes import Shard
from marlkit.core.errors import MarlkitError
from marlkit.core.spec import TeamSpec
from marlkit.core.staging import open_output
from marlkit.data.folder import DATASET_LAYOUT, MANIFEST, FolderWriter
from marlkit.data.shards import PIECE_BYTES, merge_shards

MOST_SMALL_FILES = 64
"""Then they are merged, since a process can map only so many files."""


@contextmanager
def growing_folder(
    folder: Path, spec: TeamSpec, env: str | None, overwrite: bool
) -> Iterator[Callable[[Shard], None]]:
    """Gives the function that appends. An exception from the body gains a note on what is kept."""
    with open_output(folder, DATASET_LAYOUT, overwrite) as output:
        writer = FolderWriter(output.path, spec, env)
        growth = _Growth(writer)
        try:
            yield growth.append
            growth.merge()
        except BaseException as error:
            # The disk may be what failed.
            with suppress(MarlkitError):
                growth.merge()
            if growth.saved:
                error.add_note(f"{output.path} keeps {growth.saved:,} finished episodes.")
            elif (folder / MANIFEST).exists():
                error.add_note(f"The old dataset in {folder} is unchanged.")
            raise
        finally:
            writer.tidy()


@dataclass(frozen=True)
class _State:
    """Replaced as a whole, so that Ctrl-C can neither drop an episode nor count it twice."""

    episodes: int = 0
    final_files: tuple[str, ...] = ()
    small_files: tuple[str, ...] = ()
    latest: tuple[Shard, ...] = ()
    """All that the final files lack."""


class _Growth:
    def __init__(self, writer: FolderWriter) -> None:
        self._writer, self._state = writer, _State()
        self.saved = 0

    def append(self, shard: Shard) -> None:
        old = self._state
        self._state = state = replace(
            old, episodes=old.episodes + len(shard.lengths), latest=(*old.latest, shard)
        )
        if _is_large(state.latest) or len(state.small_files) >= MOST_SMALL_FILES:
            self.merge()
        else:
            self._publish(replace(state, small_files=old.small_files + self._writer.write([shard])))

    def merge(self) -> None:
        """Put the latest episodes into as few files as possible."""
        state = self._state
        if state.latest:
            files = self._writer.write(state.latest)
            if _is_large(state.latest):
                state = _State(state.episodes, state.final_files + files)
            else:
                state = replace(state, small_files=files, latest=tuple(merge_shards(state.latest)))
        if state.episodes:
            self._publish(state)
            self._writer.tidy()

    def _publish(self, state: _State) -> None:
        self._state = state
        self._writer.publish(state.final_files + state.small_files)
        self.saved = state.episodes


def _is_large(shards: tuple[Shard, ...]) -> bool:
    return sum(shard.bytes for shard in shards) >= PIECE_BYTES
