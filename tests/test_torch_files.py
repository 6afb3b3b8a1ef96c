"""Both formats of `torch.save`, read by the restricted unpickler."""

import io
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch

from marlkit.data.torch_file import is_torch_file, load_plain_data
from marlkit.data.unpickling import STORAGE_DTYPES

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved.th"


def save_file(file, value, is_zip, **options):
    torch.save(value, file, _use_new_zipfile_serialization=is_zip, **options)
    return file


class StorageReference(tuple):
    """Pickled as a persistent id."""


class TensorDeclaration:
    def __init__(self, element_count=6, offset=0, shape=(2, 3), strides=(3, 1), view=None):
        storage = ("storage", torch.FloatStorage, "0", "cuda:3", element_count, view)
        self.arguments = StorageReference(storage), offset, shape, strides, False, {}

    def __reduce__(self):
        return torch._utils._rebuild_tensor_v2, self.arguments


def write_declaration(file, is_zip, keys=("0",), **declaration):
    """A file that stores the floats 0 to 5, saved from a GPU, whatever its pickle declares."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return tuple(value) if isinstance(value, StorageReference) else None

    stream, values = io.BytesIO(), np.arange(6, dtype="<f4").tobytes()
    Pickler(stream, 2).dump(TensorDeclaration(**declaration))
    if is_zip:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("saved/data.pkl", stream.getvalue())
            for key in keys:
                archive.writestr(f"saved/data/{key}", values)
        return file
    storages = ((6).to_bytes(8, "little") + values) * len(keys)
    file.write_bytes(encode_header() + stream.getvalue() + pickle.dumps(keys, 2) + storages)
    return file


def encode_header():
    return b"".join(pickle.dumps(each, 2) for each in (torch.serialization.MAGIC_NUMBER, 1001, {}))


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_dtype_and_view_keeps_its_values(file, is_zip, protocol):
    base = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)) * 50
    tensors = [base.to(dtype) for dtype in STORAGE_DTYPES.values()]
    tensors += [base.T, base[1:, ::2], base[2, 3], base[0].expand(3, 6), torch.empty(0, 2)]
    tensors += [torch.nn.Parameter(base)]
    others = {"step": 3, "name": "é", "loss": np.float32(0.5), "none": None}
    arrays = [np.arange(6).reshape(2, 3).T, np.zeros(0)]
    save_file(file, (tensors, others, arrays), is_zip, pickle_protocol=protocol)
    assert is_torch_file(file)
    loaded_tensors, loaded_others, loaded_arrays = load_plain_data(file)
    torch.testing.assert_close([each.tensor for each in loaded_tensors], tensors, rtol=0, atol=0)
    assert loaded_others == others
    assert [np.asarray(each).tolist() for each in loaded_arrays] == [a.tolist() for a in arrays]


@both_formats
def test_a_cuda_storage_loads_on_the_cpu(file, is_zip):
    tensor = load_plain_data(write_declaration(file, is_zip)).tensor
    assert (tensor.device.type, tensor.tolist()) == ("cpu", [[0, 1, 2], [3, 4, 5]])


def test_a_legacy_storage_view_adds_its_offset(file):
    write_declaration(file, False, view=("1", 2, 4), offset=1, shape=(3,), strides=(1,))
    assert load_plain_data(file).tensor.tolist() == [3, 4, 5]


@both_formats
@pytest.mark.parametrize(
    "declaration",
    [
        {"element_count": 1 << 40},
        {"element_count": 7},
        {"element_count": -6},
        {"element_count": 5, "shape": (1, 3)},
        {"offset": 1},
        {"offset": -1},
        {"shape": (3, 3)},
        {"strides": (4, 1)},
        {"strides": (-3, 1), "offset": 3},
        {"strides": (1 << 62, 1), "shape": (5, 3)},
        {"view": ("1", 4, 6)},
        {"keys": ()},
    ],
    ids=str,
)
def test_a_declaration_that_the_stored_bytes_contradict_is_refused(file, is_zip, declaration):
    with pytest.raises(ValueError, match="damaged"):
        load_plain_data(write_declaration(file, is_zip, **declaration))


@both_formats
def test_a_huge_view_of_a_small_storage_is_refused(file, is_zip):
    with pytest.raises(ValueError, match="limit is 256 MiB"):
        load_plain_data(write_declaration(file, is_zip, shape=(1 << 20, 1 << 20), strides=(0, 0)))


@pytest.mark.parametrize(
    "opcodes",
    [
        pickle.NONE + pickle.LONG_BINPUT + (1 << 27).to_bytes(4, "little"),
        pickle.BINBYTES8 + (1 << 40).to_bytes(8, "little"),
    ],
    ids=["memo index", "byte count"],
)
def test_a_huge_size_in_the_pickle_is_refused(file, opcodes):
    file.write_bytes(encode_header() + opcodes + pickle.STOP + pickle.dumps([], 2))
    with pytest.raises(ValueError, match="damaged"):
        load_plain_data(file)


@both_formats
def test_a_disallowed_global_is_named_and_not_called(file, is_zip):
    class Copier:
        def __reduce__(self):
            return shutil.copy, (__file__, str(file.with_name("copy")))

    with pytest.raises(ValueError, match=r"'shutil\.copy'.*state_dict"):
        load_plain_data(save_file(file, {"weight": Copier()}, is_zip))
    assert not file.with_name("copy").exists()


@both_formats
def test_every_truncation_is_refused(file, is_zip):
    content = save_file(file, {"weight": torch.ones(3)}, is_zip).read_bytes()
    for size in range(0, len(content), 7 if is_zip else 1):
        file.write_bytes(content[:size])
        with pytest.raises(ValueError, match="damaged"):
            load_plain_data(file)


def test_a_changed_byte_in_an_archive_is_refused_or_changes_no_value(file):
    content = save_file(file, {"weight": torch.arange(50.0)}, True).read_bytes()
    generator, refusal_count = random.Random(0), 0
    for _ in range(200):
        changed = bytearray(content)
        changed[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        file.write_bytes(changed)
        try:
            assert load_plain_data(file)["weight"].tensor.tolist() == list(range(50))
        except ValueError:
            refusal_count += 1
    assert refusal_count > 20
