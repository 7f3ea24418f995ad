"""A report as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Sequence
from html import escape
from typing import Any

from rapidfuzz.distance import Levenshtein

from jaxtrain.ocr._pictures import picture
from jaxtrain.ocr._predictions import Reading

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { display: inline-table; vertical-align: top; margin: 0 3em 1em 0; border-collapse: collapse }
th, td { text-align: left; padding: 0 1em 0 0; border-bottom: 1px solid #ddd }
figure { margin: 1.5em 0 } figcaption { color: #666; font-size: 0.85em }
img { max-width: 100%; border: 1px solid #ddd }
p { margin: 0; white-space: pre-wrap } figure p { font: 1.25em serif; text-align: left }
del, ins { background: #bfe8bf; text-decoration: none } ins { background: #ffc4c4 }
"""


def page(
    summary: str, tables: Sequence[Sequence[Sequence[str]]], worst: Sequence[tuple[Reading, Any]]
) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Recognition report</title>',
        f"<style>{_STYLE}</style><h1>Recognition report</h1><p>{escape(summary)}</p><br>",
        *(_table(rows) for rows in tables),
        "<h2>The worst lines</h2><p>The transcription comes first, and then what was read.</p>",
        *(_figure(reading, pixels) for reading, pixels in worst),
    ]
    return "\n".join([*parts, "</html>\n"])


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(rows[0], 'th')}{''.join(row(cells, 'td') for cells in rows[1:])}</table>"


def _figure(reading: Reading, pixels: Any) -> str:
    truth = text = image = ""
    edits = Levenshtein.opcodes(reading.truth, reading.text).as_list()
    for kind, start, end, text_start, text_end in edits:
        wanted, read = escape(reading.truth[start:end]), escape(reading.text[text_start:text_end])
        truth += wanted if kind == "equal" else f"<del>{wanted}</del>"
        text += read if kind == "equal" else f"<ins>{read}</ins>"
    if pixels is not None:
        picture([pixels]).save(png := io.BytesIO(), "PNG")
        image = (
            f'<img alt="" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
        )
    return (
        f"<figure><figcaption>{escape(reading.name)}: {reading.errors} wrong</figcaption>"
        f'{image}<p dir="auto">{truth}</p><p dir="auto">{text}</p></figure>'
    )
