"""Saved parameters: one safetensors file, keyed by variable name."""

import numpy as np
import safetensors.numpy

from jaxtrain._base import InputError, MissingFileError, PathLike, local_path, write_whole
from jaxtrain._model._variables import Arrays

FORMAT = 1


def write_parameters(path: PathLike, arrays: Arrays) -> None:
    tensors = {name: np.array(array, order="C") for name, array in arrays.items()}
    content = safetensors.numpy.save(tensors, metadata={"jaxtrain_format": str(FORMAT)})
    write_whole(local_path(path), content)


def read_parameters(path: PathLike) -> Arrays:
    file = local_path(path)
    if file.is_dir():
        raise InputError(
            f"{path} is a folder, not a parameter file. "
            "For a run folder, use jt.load_run(path).restore(model)."
        )
    if not file.exists():
        raise MissingFileError(f"{path}: no such file. Write one with save_parameters().")
    try:
        with safetensors.safe_open(file, framework="numpy") as tensors:
            version = int((tensors.metadata() or {}).get("jaxtrain_format", FORMAT))
            arrays = {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or is not a safetensors file ({error}). "
            "Give a file that save_parameters() wrote."
        ) from error
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer jaxtrain. Upgrade it.")
    return arrays
