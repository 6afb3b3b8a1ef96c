"""The arrays of a flashbax Vault: zarr, in an OCDBT store.

`metadata.json` is never read, so the file cannot choose a driver or an address. The store names
its own data files, but tensorstore's file driver refuses any name with `..` in it.
"""

import re
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from marlkit.data.fields import Field, FieldOpeners, Sizes, check_piece

STORE = "manifest.ocdbt"
ARRAY_SUFFIX = "/.zarray"


def is_vault(folder: Path) -> bool:
    """The second test finds one whose copying stopped short, which gets a better error."""
    return (folder / STORE).exists() or all((folder / n).exists() for n in ("metadata.json", "d"))


def open_vault(directory: Path) -> FieldOpeners:
    """The fields by dotted name, each `[steps,...]`."""
    store = _Store(directory)
    for name in ("vault_index", "terminals"):
        if name not in store.paths:
            raise ValueError(f"it has no field {name}, only {', '.join(store.paths) or 'metadata'}")
    index = store.open("vault_index")
    counter = Sizes().fit(_field("vault_index", index), "entries")
    if counter.shape != (1,) or counter.dtype.kind == "f" or (steps := counter.read().item()) < 1:
        raise ValueError("vault_index must be one whole number above 0")

    def open_field(name: str) -> Field:
        array = store.open(name)
        if array.rank < 2 or array.shape[0] != 1 or array.shape[1] < steps:
            raise ValueError(f"{name} has shape {array.shape}, and should be [1, {steps}+, ...]")
        return _field(name, array[0, :steps])

    return {name: partial(open_field, name) for name in store.paths if name != "vault_index"}


def _field(name: str, array: Any) -> Field:
    return Field(name, array.shape, array.dtype.numpy_dtype, lambda p: array[p].read().result())


class _Store:
    def __init__(self, folder: Path) -> None:
        try:
            import tensorstore
        except ModuleNotFoundError:
            raise ValueError("a Vault needs tensorstore: pip install tensorstore") from None
        for path in folder.rglob("*"):
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                raise ValueError(f"{path.relative_to(folder)} must be a plain file, and not a link")
        if not (folder / STORE).exists():
            raise ValueError(f"it has no {STORE}")
        self._open = tensorstore.open
        self._spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}}
        try:
            keys = tensorstore.KvStore.open(self._spec).result().list().result()
        except ValueError:
            raise ValueError("its list of fields is damaged or cut short") from None
        texts = (key.decode(errors="replace") for key in keys)
        paths = (text.removesuffix(ARRAY_SUFFIX) for text in texts if text.endswith(ARRAY_SUFFIX))
        # So that `infos.state.` and JAX's own spelling, `['infos']['state']`, are one name.
        self.paths = {".".join(re.findall(r"\w+", path)): path for path in paths}

    def open(self, name: str) -> Any:
        spec = {"driver": "zarr", "kvstore": self._spec | {"path": f"{self.paths[name]}/"}}
        try:
            array = self._open(spec, read=True).result()
            if array.fill_value is None:
                # Every chunk was written then, so one that is missing must not read as zeros.
                array = self._open(spec | {"fill_missing_data_reads": False}, read=True).result()
        except ValueError:
            raise ValueError(f"{name} is damaged") from None
        chunk: Any = array.chunk_layout.read_chunk.shape or ()
        check_piece(f"a chunk of {name}", prod(chunk) * array.dtype.numpy_dtype.itemsize)
        return array
