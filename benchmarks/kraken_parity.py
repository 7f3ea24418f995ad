"""Does a model make the same errors in jaxtrain and in kraken, whichever of them trained it?"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

import jaxtrain as jt


def ketos_errors(model: Path, lines: Path, flags: argparse.Namespace) -> int:
    ketos = harness.peer_environment(flags, "kraken") / "ketos"
    command = [ketos, "--workers", "0", "test", "-m", model, "-f", "path", "-u", "NFD", "-e", lines]
    done = subprocess.run(command, cwd=lines.parent, capture_output=True, text=True)
    if not (found := re.search(r"\d+\s+Characters\s+(\d+)\s+Errors", done.stdout)):
        sys.exit(f"ketos failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return int(found[1])


def main() -> None:
    parser = harness.parser(__doc__, ["by-ketos", "exported"])
    parser.add_argument("--run", type=Path, help="a run on the French lines, to export")
    flags = parser.parse_args()
    lines, models, rows = harness.data(flags, "ocr/french/test.txt"), {}, []
    with tempfile.TemporaryDirectory() as folder:
        if "by-ketos" in flags.only:
            models["by ketos"] = harness.data(flags, "ocr/kraken_model/french.safetensors")
        if "exported" in flags.only:
            if flags.run is None:
                parser.error("give --run, or --only by-ketos")
            models["exported"] = Path(folder, "exported.safetensors")
            jt.ocr.load(flags.run).export(models["exported"])
        for name, model in models.items():
            row = {"model": name, "errors in jaxtrain": jt.ocr.load(model).test(lines)["errors"]}
            if not flags.no_peer:
                row["errors in ketos"] = ketos_errors(model, lines, flags)
            rows.append(row)
    harness.report(rows, ["model"], flags.json)


if __name__ == "__main__":
    main()
