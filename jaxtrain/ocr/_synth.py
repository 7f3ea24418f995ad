"""Making training lines from text and fonts."""

import dataclasses
import io
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin, features

from jaxtrain._base import (
    InputError,
    MissingFileError,
    OccupiedError,
    PathLike,
    check_count,
    check_limit,
    check_not_inputs,
    check_seed,
    local_path,
    locked,
    some,
    write_whole,
    writing,
)
from jaxtrain._text import ENCODING_HELP, check_encoding, read_text
from jaxtrain._train import Options, option
from jaxtrain.ocr._bidi import direction_of, usual_direction
from jaxtrain.ocr._handwriting._ink import handwrite
from jaxtrain.ocr._input._digests import digest_of_bytes
from jaxtrain.ocr._input._line import Skipped, usable
from jaxtrain.ocr._input._transcriptions import GT_SUFFIX
from jaxtrain.ocr._render import default_fonts, render
from jaxtrain.ocr._text import describe

_MOST_LINES = 10_000_000
_MARK = "jaxtrain-synth"  # The key of a text chunk in each PNG file.
_OWN_FILE = re.compile(r"line-\d{6,}(\.png|\.gt\.txt)")
# From Hebrew to Khmer and Mongolian, letters are reordered or change shape with their neighbours.
_SHAPED = re.compile("[\u0590-\u109f\u1780-\u18af\ufb1d-\ufdff\ufe70-\ufefc]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SynthOptions(Options):
    fonts: tuple[str, ...] = option((), "A font to draw with.", flags=("--font",), metavar="FILE")
    count: int | None = option(None, "Lines to make, reusing the text.  [default: each once]")
    max_length: int = option(60, "Wrap longer lines at this many characters.")
    handwritten: bool = option(False, "Draw each line as another writer would, not as print.")
    seed: int = option(0, "Seeds the choice of fonts and the wear.")
    overwrite: bool = option(False, "Replace the synthetic lines that are in the folder.")
    encoding: str | None = option(None, ENCODING_HELP, metavar="NAME")


def synth(text: PathLike | Iterable[str], out: PathLike, **options: Any) -> list[Path]:
    """Draw lines as worn print or handwriting, and return the images. Each has its `.gt.txt`.

    Args:
        text: A text file, or a list of lines.
        out: The folder to write to.
        **options: The flags of `jaxtrain ocr synth`, such as `fonts` and `count`.

    Returns:
        The paths of the images, which are grey PNG files.

    Examples:
        >>> files = jt.ocr.synth(["one line", "and another"], "lines")
        >>> [file.name for file in files]
        ['line-000001.png', 'line-000002.png']
        >>> files[1].with_suffix(".gt.txt").read_text().strip()
        'and another'
    """
    chosen = SynthOptions.from_keywords(options)
    check_seed(chosen.seed)
    check_count("max_length", chosen.max_length)
    check_limit("count", 1 if chosen.count is None else chosen.count, _MOST_LINES)
    check_encoding(chosen.encoding)
    given: Any = [chosen.fonts] if isinstance(chosen.fonts, str | Path) else chosen.fonts
    fonts = {font: _characters_in(font) for font in [*map(local_path, given)] or default_fonts()}
    lines = usable(list(_lines(text, fonts, chosen)), "text")
    usual, folder = usual_direction(lines), local_path(out)
    files = [folder / f"line-{index + 1:06}.png" for index in range(chosen.count or len(lines))]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder) as is_free:
        if not is_free:
            raise OccupiedError(f"Another process is writing to {folder}. Use another folder.")
        _make_room(folder, chosen.overwrite, text)
        for index, file in enumerate(files):
            content = lines[index % len(lines)]
            rng = np.random.default_rng([chosen.seed, index])
            needed = _visible(content)
            able = [font for font, has in fonts.items() if needed <= has]
            font = able[rng.integers(len(able))]
            if chosen.handwritten:
                image = handwrite(content, font, fonts, rng)
            else:
                right_to_left = direction_of(content, usual) == "R"
                image = render(content, font, rng, right_to_left=right_to_left)
            _write_line(image, content, file)
    return files


def _write_line(image: Image.Image, text: str, file: Path) -> None:
    """The image carries a digest of its text, which shows later that both files are ours."""
    transcription, mark, png = f"{text}\n".encode(), PngImagePlugin.PngInfo(), io.BytesIO()
    mark.add_text(_MARK, digest_of_bytes(transcription))
    image.save(png, "PNG", pnginfo=mark)
    write_whole(file, png.getvalue())
    write_whole(file.with_suffix(GT_SUFFIX), transcription)


def _is_ours(file: Path) -> bool:
    """Whether `_write_line` wrote this image or transcription, and nobody has edited it."""
    image_file = file.with_name(f"{file.name.partition('.')[0]}.png")
    try:
        with Image.open(image_file) as image:
            mark = image.info.get(_MARK)
        if file == image_file:
            return mark is not None
        return mark == digest_of_bytes(file.read_bytes())
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _lines(
    text: PathLike | Iterable[str], fonts: dict[Path, set[str]], options: SynthOptions
) -> Iterator[str | Skipped]:
    if isinstance(text, str | Path) or not isinstance(text, Iterable):
        name, rows = f"{text}, line", read_text(local_path(text), options.encoding).splitlines()
    else:
        name, rows = "line", list(text)
    for number, row in enumerate(rows, start=1):
        for part in textwrap.wrap(" ".join(row.split()), options.max_length):
            problem = _problem_of(part, fonts, options)
            yield Skipped(f"{name} {number}", problem=problem) if problem else part


def _characters_in(font: Path) -> set[str]:
    from fontTools.ttLib import TTFont

    if not font.is_file():
        raise MissingFileError(f"{font}: no such font file. Check the path.")
    try:
        with TTFont(font, fontNumber=0, lazy=True) as face:
            return set(map(chr, face.getBestCmap()))
    except Exception as error:  # fontTools raises all kinds on a damaged file.
        raise InputError(f"{font} is not a TrueType or OpenType font ({error}).") from error


def _visible(text: str) -> set[str]:
    return {x for x in set(text) if unicodedata.category(x) != "Cf"}


def _problem_of(text: str, fonts: dict[Path, set[str]], options: SynthOptions) -> str | None:
    if _SHAPED.search(text):
        if options.handwritten:
            return "needs shaping, but --handwritten draws letter by letter"
        if not features.check("raqm"):
            return "needs shaping, which Pillow does only once FriBiDi is installed"
    needed = _visible(text)
    if any(needed <= has for has in fonts.values()):
        return None
    fewest_missing = min((needed - has for has in fonts.values()), key=len)
    listing = ", ".join(map(describe, sorted(fewest_missing)))
    return f"has characters that no one font has ({listing}; give a --font that does)"


def _make_room(folder: Path, overwrite: bool, text: object) -> None:
    with writing(folder):
        # A transcription comes before its image, without which it would not be known for ours.
        earlier = sorted(file for file in folder.iterdir() if _OWN_FILE.fullmatch(file.name))
    if earlier and not overwrite:
        raise OccupiedError(
            f"{folder} already has lines. Pass --overwrite (overwrite=True), or use another folder."
        )
    check_not_inputs(earlier, [text])
    others = [file.name for file in earlier if not _is_ours(file)]
    if others:
        raise OccupiedError(
            f"{folder} has lines that were edited, or are not marked as synthetic: "
            f"{some(others, 3)}. Move or delete them, or use another folder."
        )
    with writing(folder):
        for file in earlier:
            file.unlink()
