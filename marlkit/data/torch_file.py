"""What another tool wrote with `torch.save`, read without running any code.

`torch.load` is not used: since torch 2.16 it reads the format from before torch 1.6 only with
`weights_only=False`, which runs code from the file.
"""

import io
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from marlkit.core.errors import MarlkitError
from marlkit.data.unpickling import TensorUnpickler

ZIP_START = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF"
"""The start of torch's magic number, pickled. It follows the pickle protocol's own header."""
MAX_BYTES = 256 << 20


def is_torch_file(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(20)
    return start.startswith(ZIP_START) or LEGACY_MAGIC in start


def load_plain_data(file: Path) -> object:
    """Read a file in either format of `torch.save`.

    Returns:
        Numbers, strings and containers, with a `PickledTensor` for each tensor. `np.asarray`
        converts those, and the substitutes for numpy's arrays.

    Raises:
        ValueError: With the cause, if the file is damaged, too large, or holds other objects.
    """
    check_size(file.stat().st_size)
    content = file.read_bytes()
    try:
        return _load_archive(content) if content.startswith(ZIP_START) else _load_legacy(content)
    except MarlkitError:
        raise
    except Exception:
        # Damage to a pickle can surface as almost any exception.
        raise ValueError("it is damaged or cut short") from None


def check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise MarlkitError(
            f"it takes {byte_count >> 20:,} MiB, and the limit is {MAX_BYTES >> 20} MiB"
        )


def _load_archive(content: bytes) -> object:
    """A ZIP archive of ROOT/data.pkl, and ROOT/data/KEY for each storage."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        check_size(byte_count)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise MarlkitError("it is a ZIP archive that torch.save did not write")

        def read_member(name: str) -> bytes:
            # Without a size, `read` decompresses all that there is before it truncates the result.
            with archive.open(members[name]) as stream:
                return stream.read(members[name].file_size)

        if "byteorder" in members and read_member("byteorder") != b"little":
            raise MarlkitError("it is big-endian. Save it again on a little-endian machine")
        unpickler = TensorUnpickler(io.BytesIO(read_member("data.pkl")), byte_count, check_size)
        result = unpickler.load()
        for key, storage in unpickler.storages.items():
            _fill_storage(storage, read_member(f"data/{key}"))
    return result


def _load_legacy(content: bytes) -> object:
    """Five pickles, and then each storage after its element count."""
    stream = io.BytesIO(content)
    _magic_number, _version, _system, unpickler, key_unpickler = (
        TensorUnpickler(stream, len(content), check_size) for _ in range(5)
    )
    result, keys = unpickler.load(), key_unpickler.load()
    for key in keys:
        storage = unpickler.storages.pop(key)
        if int.from_bytes(stream.read(8), "little") != len(storage):
            raise ValueError(key)
        _fill_storage(storage, stream.read(storage.nbytes))
    if unpickler.storages or stream.read(1):
        raise ValueError(keys)
    return result


def _fill_storage(storage: Tensor, content: bytes) -> None:
    """Raises a ValueError unless `content` has exactly the size of `storage`."""
    storage.view(torch.uint8).numpy().data[:] = content
