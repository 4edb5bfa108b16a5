"""Reading the pickles that public data sets ship, without running what they name."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import cause, read_bytes

_NUMPY_CORES = ("numpy.core", "numpy._core")


class _Record:
    """Stands in for a NumPy or SciPy object, whose own unpickling trusts the file. It only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _SparseRecord(_Record):
    pass


def _buffer_record(content: bytes, dtype: _Record, shape: tuple[int, ...], order: str) -> _Record:
    """An array as protocol 5 stores it, given the state that earlier protocols store."""
    record = _Record()
    record.state = (1, shape, dtype, order == "F", content)
    return record


_ALLOWED: dict[tuple[str, str], Any] = {
    **dict.fromkeys([("__builtin__", "list"), ("builtins", "list"), ("numpy", "ndarray"), ("numpy", "dtype")], _Record),
    ("collections", "defaultdict"): lambda *_: {},
    ("_codecs", "encode"): lambda text, _: text,
    **{(f"{core}.multiarray", "_reconstruct"): _Record for core in _NUMPY_CORES},
    **{(f"{core}.numeric", "_frombuffer"): _buffer_record for core in _NUMPY_CORES},
    **{(module, "csr_matrix"): _SparseRecord for module in ("scipy.sparse.csr", "scipy.sparse._csr")},
}


class _Unpickler(pickle._Unpickler):
    """The one in Python: the one in C fills a table as long as the largest label that the file gives an object."""

    def _load_byte_array(self: Any) -> None:
        """Unlike the original, this allocates nothing on the file's word."""
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: _load_byte_array}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not on the allow-list")
        return _ALLOWED[module, name]


def _array(record: _Record) -> np.ndarray:
    _, shape, dtype_record, column_major, content = record.state
    dtype = np.dtype(dtype_record.arguments[0]).newbyteorder(dtype_record.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"an array holds {dtype}, not numbers")
    content = content.encode("latin-1") if isinstance(content, str) else content
    return np.frombuffer(content, dtype).reshape(shape, order="F" if column_major else "C")


def read_pickle(path: Path) -> Any:
    """Plain Python values, a numeric array, or a CSR matrix, which comes back as a dense array."""
    content = read_bytes(path)
    try:
        value = _Unpickler(io.BytesIO(content), encoding="latin-1").load()
        if not isinstance(value, _SparseRecord):
            return _array(value) if isinstance(value, _Record) else value
        values, indices, offsets = (_array(value.state[key]) for key in ("data", "indices", "indptr"))
        shape = value.state["_shape"]
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"{path}: is truncated, damaged or not a data set's pickle: {cause(error)}") from error
    return assembly.dense(assembly.csr_matrix(values, indices, offsets, shape, path), path)


def read_torch_arrays(path: Path) -> dict[str, torch.Tensor]:
    """A dict of numeric arrays or tensors, as `torch.save` wrote it."""
    reconstruct = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd")]
    allowed += [(reconstruct, f"{core}.multiarray._reconstruct") for core in _NUMPY_CORES]
    # Leaving the context withdraws its entries, so those that the program registered itself must not be among them.
    registered = torch.serialization.get_safe_globals()
    content = read_bytes(path)
    try:
        if content.startswith(b"PK"):
            limits.check_archive(zipfile.ZipFile(io.BytesIO(content)).infolist(), path.stat().st_size, path)
        with torch.serialization.safe_globals([entry for entry in allowed if entry not in registered]):
            arrays = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        arrays = {key: np.asarray(value) for key, value in arrays.items()}
        # With strides of zero, a few bytes stand for an array of any size.
        limits.check_expansion(sum(array.nbytes for array in arrays.values()), path.stat().st_size, path)
        return {key: assembly.tensor(array) for key, array in arrays.items()}
    except Exception as error:  # As above. Torch's own message advises switching the allow-list off.
        raise ValueError(f"{path}: is damaged, oversized or holds more than a dict of numeric arrays") from error
