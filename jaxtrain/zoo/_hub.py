"""A pretrained model's files, from the Hugging Face Hub or from a folder."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxtrain._base import InputError, MissingFileError, PathLike, StorageError, note

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A folder with `config.json` and `model.safetensors`.

    Attributes:
        reference: The arguments with which `find_model` gives these very files again.
    """

    folder: Path
    reference: dict[str, str]

    def config(self) -> Any:
        try:
            return json.loads((self.folder / _CONFIG).read_bytes())
        except ValueError as error:
            raise self.damaged(_CONFIG, error) from error

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        # A file that stayed open would keep all that was read of it in memory, a second time.
        try:
            with safetensors.safe_open(self.folder / _WEIGHTS, framework="numpy") as file:
                found = file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise self.damaged(_WEIGHTS, error) from error
        if found.shape != shape:
            raise self.damaged(_WEIGHTS, f"{name} has shape {found.shape}, not {shape}")
        return found.astype(np.float32, copy=False)

    def damaged(self, name: str, reason: object) -> InputError:
        return InputError(
            f"{self.folder / name} is damaged, or is of another kind of model ({reason}). "
            "Download it again, or name another repository."
        )


def find_model(repository: PathLike, revision: str = "main", checksum: str = "") -> ModelFiles:
    """Find a model in a folder or in the Hub's cache, or else download it.

    Raises:
        ValueError: A `checksum` is given, and the files have another.
    """
    folder = Path(repository).expanduser()
    if (
        not isinstance(repository, str)
        or folder.is_dir()
        or folder.is_absolute()
        or repository.startswith(".")
    ):
        folder = folder.absolute()
        reference = {"repository": str(folder)}
    else:
        folder = _from_the_hub(repository, revision)
        reference = {"repository": repository, "revision": folder.name}  # That is the commit.
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise MissingFileError(
                f"{folder} has no {name}. Put the model's {_CONFIG} and {_WEIGHTS} there. If they "
                "have moved, correct `repository` in the options or in the run's run.json."
            )
    found = _checksum(folder)
    if checksum not in ("", found):
        raise InputError(
            f"The weights in {folder} have changed since this run was made: their checksum was "
            f"{checksum}, and is now {found}. Put the earlier files back, or train again."
        )
    return ModelFiles(folder, reference | {"checksum": found})


def _from_the_hub(repository: str, revision: str) -> Path:
    """A copy in the cache is used without asking the Hub whether it has a newer one."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        cached = [
            hub.try_to_load_from_cache(repository, name, revision=revision)
            for name in (_CONFIG, _WEIGHTS)
        ]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        # Unlike a download, this fails at once if there is no network.
        url = hub.hf_hub_url(repository, _WEIGHTS, revision=revision)
        size = hub.get_hf_file_metadata(url).size or 0
        note(f"Downloading {repository} ({size / 1e6:,.0f} MB) from Hugging Face.")
        commit = Path(hub.hf_hub_download(repository, _CONFIG, revision=revision)).parent.name
        return Path(hub.hf_hub_download(repository, _WEIGHTS, revision=commit)).parent
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
    ) as error:
        raise MissingFileError(
            f"{repository!r} is no folder, and Hugging Face has no such model with {_CONFIG} and "
            f"{_WEIGHTS} at revision {revision!r}. Check the name or, if it is private, run "
            "`hf auth login`."
        ) from error
    except Exception as error:  # Its HTTP client's errors have no base in common with its own.
        raise StorageError(
            f"{repository} is not on this machine, and can't be downloaded "
            f"({type(error.__cause__ or error).__name__}). Elsewhere, run "
            f"`hf download {repository} --revision {revision} --local-dir DIR`, copy DIR here, "
            "and give --model-option repository=DIR."
        ) from error


def _checksum(folder: Path) -> str:
    files = [folder / _CONFIG, folder / _WEIGHTS]
    each = (_sha256(x, x.stat().st_size, x.stat().st_ctime_ns) for x in files)
    return hashlib.sha256(b"".join(each)).hexdigest()[:16]


@functools.lru_cache(maxsize=8)
def _sha256(file: Path, size: int, changed: int) -> bytes:
    """`size` and `changed` only tell whether the file is still the one that was read."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
