"""Reads the index of a distributed checkpoint, which torch stores as a pickle, without running any code of the file."""

import io
import pathlib
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata

from rlx.errors import first_line

_RECORDS = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, metadata.TensorProperties),
    *(metadata.TensorStorageMetadata, metadata.ChunkStorageMetadata, metadata._MEM_FORMAT_ENCODING),
    *(filesystem._StorageInfo, torch.Size, torch.serialization._get_layout),
)
# BytesStorageMetadata is left out: rlx stores only tensors, and torch would unpickle any other entry.
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(record.__module__, record.__name__): record for record in _RECORDS},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{(module, "PosixPath"): pathlib.PurePosixPath for module in ("pathlib", "pathlib._local")},  # as of Python 3.13
}


class _Unpickler(pickle.Unpickler):
    """This unpickler builds only the classes that an index of tensors is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which rlx never stores and does not run")
        return _ALLOWED[module, name]


def read_metadata(folder: Path) -> dcp.Metadata:
    """Raises ValueError, with the path, for any file that is not an index of tensors in this folder."""
    path = folder / ".metadata"
    try:
        index = _Unpickler(io.BytesIO(path.read_bytes())).load()
        if not isinstance(index, dcp.Metadata) or not all(
            type(entry) is dcp.TensorStorageMetadata for entry in index.state_dict_metadata.values()
        ):
            raise ValueError("it is no index of tensors")
        for location in index.storage_data.values():
            if Path(location.relative_path).name != location.relative_path or location.transform_descriptors:
                raise ValueError("it points outside its folder, or to an extension of torch")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is damaged: {first_line(error)}.") from None
    return index


class Reader(dcp.FileSystemReader):
    """This is a checkpoint reader that checks the index. torch reads the tensors themselves with `weights_only`."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return read_metadata(Path(self.path))


def check_tensors(folder: Path) -> None:
    """Each stored tensor is a zip archive, whose CRC torch writes and never compares. Raises ValueError."""
    for key, location in read_metadata(folder).storage_data.items():
        path = folder / location.relative_path
        try:
            with path.open("rb") as file:
                file.seek(location.offset)
                if zipfile.ZipFile(io.BytesIO(file.read(location.length))).testzip():
                    raise ValueError("its CRC does not match")
        except Exception as error:  # and so can a damaged archive
            raise ValueError(f"{path} is damaged at {key.fqn}: {first_line(error)}.") from None
