"""The model for handwriting that comes with jaxtrain. `CREDITS.md` says what it was made from."""

from collections.abc import Iterable
from pathlib import Path

from jaxtrain._base import PathLike
from jaxtrain._parallel import DeviceChoice
from jaxtrain._run import RunFolder, exists, run_path
from jaxtrain.ocr._packing import from_bytes
from jaxtrain.ocr._recognizer import Recognizer

NAME = "handwriting"
FILE = Path(__file__).with_name(f"{NAME}.msgpack")
_LEAST_LATIN = 0.8  # Of a text's letters.


def names_the_base(model: PathLike) -> bool:
    """A run or a file of that name comes first, but a folder of pages doesn't."""
    if not isinstance(model, str) or model != NAME:
        return False
    path = run_path(model)
    return not exists(path) or (path.is_dir() and not RunFolder(path).usable.holds_run())


def load_base(devices: DeviceChoice, shard: bool) -> Recognizer:
    mend = "Install jaxtrain again."
    base = from_bytes(FILE.read_bytes(), source=str(FILE), mend=mend, devices=devices, shard=shard)
    base._is_base = True
    return base


def is_in_latin_script(texts: Iterable[str]) -> bool:
    from fontTools.unicodedata import script

    letters = [letter for text in texts for letter in text if letter.isalpha()]
    return sum(script(letter) == "Latn" for letter in letters) > _LEAST_LATIN * len(letters)
