"""Make the model that `--load handwriting` starts from.

    pip install wordfreq==3.1.1
    python scripts/get_data.py data ocr/froc ocr/otinel
    python scripts/make_handwriting_base.py --data data --work base

It downloads fonts with npm and apt-get. If it is stopped, the same command goes on from there.
"""

import argparse
import re
import subprocess
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import wordfreq

import jaxtrain as jt
from jaxtrain.ocr._base_model import FILE
from jaxtrain.ocr._packing import to_bytes

HERE = Path(__file__).resolve().parent
DEBIAN_FONTS = ("fonts-breip", "fonts-dkg-handwriting", "fonts-joscelyn")
# Each language's share of the lines. The fonts' files for Western Europe have all their letters.
LANGUAGES = {"en": 17, "fr": 15, "de": 15, "it": 13, "es": 10, "nl": 8, "pt": 6}
LANGUAGES |= {"sv": 4, "da": 4, "ca": 3, "fi": 3, "is": 2}
WORD = re.compile("[a-zß-öø-ÿœ']{1,16}")
ELIDED = {"fr": "c d j l m n qu s t", "it": "all d dell l", "ca": "d l s"}
ENDINGS = {"": 820, ",": 75, ".": 50, ";": 8, ":": 8, "!": 5, "?": 5, " -": 8, "-": 10, " &": 3}
ENDINGS |= {"...": 2, " =": 1, " +": 1, "/": 2, "°": 1, " §": 1}
# froc tells apart shapes of a letter that most transcribers don't.
ALLOGRAPHS = str.maketrans("ıȷſδꝛɼɑʒ\ue476", "ijsdrrazs")

PARTS, LINES_IN_A_PART = 16, 5000
TRAINING = {"epochs": 5, "quit": "fixed", "batch_size": 16, "lr": 3e-3, "robust": False}
TRAINING |= {"band": True, "dewarp": False, "normalization": "NFC", "devices": 1}


def get_fonts(folder: Path) -> list[Path]:
    """Download the fonts, and return a file of each."""
    packages = (HERE / "handwriting_fonts.txt").read_text().split()
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", "."]
        subprocess.run([*npm, *(f"@fontsource/{x}" for x in packages)], cwd=folder, check=True)
        subprocess.run(["apt-get", "download", *DEBIAN_FONTS], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder / "debian"], check=True)
        (folder / "done").touch()
    families = sorted(folder.glob("node_modules/@fontsource/*/files"))
    fonts = [max(family.glob("*-latin-400-*.woff")) for family in families]
    return fonts + sorted(folder.glob("debian/**/*.[ot]tf"))


def words(language: str, rng: np.random.Generator) -> Iterator[str]:
    """Yield a language's words for ever. Rare ones come a little more often than in prose."""
    frequencies = wordfreq.get_frequency_dict(language, "small")
    vocabulary = [word for word in frequencies if WORD.fullmatch(word)]
    chances = np.array([frequencies[word] for word in vocabulary]) ** 0.92
    while True:
        for index in rng.choice(len(vocabulary), 10_000, p=chances / chances.sum()):
            yield vocabulary[index]


def line_of(language: str, supply: Iterator[str], rng: np.random.Generator) -> str:
    """Return a line of words, with capitals, numbers and punctuation, which the lists lack."""
    line, length = "", rng.integers(12, 40)
    capitals = 0.25 if language == "de" else 0.09
    shares = np.array(list(ENDINGS.values())) / sum(ENDINGS.values())
    while len(line) < length:
        word, chance = next(supply), rng.random()
        if word in ELIDED.get(language, "").split():
            word += "'" + next(x for x in supply if x[0] in "aeéiouh")
        if language == "de" and rng.random() < 0.4:
            word = word.replace("ss", "ß")
        if chance < 0.035:
            word = str(rng.integers(10 ** rng.integers(1, 5)))
        elif chance < 0.042:
            word = word.upper()
        elif chance < 0.042 + capitals or line.endswith(". "):
            word = word.capitalize()
        if rng.random() < 0.015:
            word = rng.choice(["({})", "({})", '"{}"', "«{}»", "[{}]"]).format(word)
        ending = rng.choice(list(ENDINGS), p=shares)
        line += word + ending + ("" if ending in ("-", "/") else " ")
    return line.strip()


def draw(folder: Path, count: int, seed: int, fonts: list[Path]) -> Path:
    """Draw lines into a folder, unless that has been done."""
    done = folder.with_suffix(".done")
    if not done.exists():
        print(f"Drawing {folder}", flush=True)
        rng = np.random.default_rng(seed)
        supplies = {language: words(language, rng) for language in LANGUAGES}
        languages = rng.choice(np.repeat(list(LANGUAGES), list(LANGUAGES.values())), count)
        text = [line_of(language, supplies[language], rng) for language in languages]
        jt.ocr.synth(text, folder, fonts=fonts, handwritten=True, seed=seed, overwrite=True)
        done.touch()
    return folder


def manuscripts(data: Path, part: str) -> list:
    """Return the lines of froc and the pages of otinel that are in a part of their splits."""
    found: list = [data / "ocr/otinel" / f"{part}.txt"]
    for name in (data / "ocr/froc" / f"{part}.txt").read_text().split():
        image = data / "ocr/froc" / name
        text = image.with_suffix(".gt.txt").read_text().strip().translate(ALLOGRAPHS)
        found.append((image, unicodedata.normalize("NFC", text)))
    return found


def install(run: Path, data: Path) -> None:
    """Put a run's network into the package. Of its lines, only the real ones can be met again."""
    base = jt.ocr.load(run)
    base._learnt = jt.ocr.lines(manuscripts(data, "train")).learnt
    FILE.write_bytes(to_bytes(base))
    print(f"Wrote {FILE}, of {FILE.stat().st_size / 1e6:.1f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="has ocr/froc and ocr/otinel")
    parser.add_argument("--work", type=Path, required=True, help="for fonts, lines and runs")
    flags = parser.parse_args()

    fonts = get_fonts(flags.work / "fonts")
    valid = [draw(flags.work / "valid", 500, 0, fonts), *manuscripts(flags.data, "val")]
    seeds = range(1, PARTS + 1)
    drawn = [draw(flags.work / f"lines-{seed}", LINES_IN_A_PART, seed, fonts) for seed in seeds]
    lines = drawn + 2 * manuscripts(flags.data, "train")  # So a line in ten is real.
    run, cache = flags.work / "run", flags.work / "cache"
    jt.ocr.train(lines, valid=valid, workdir=run, resume=True, cache=cache, **TRAINING)
    install(run, flags.data)


if __name__ == "__main__":
    main()
