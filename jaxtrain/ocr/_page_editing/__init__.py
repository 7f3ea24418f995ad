"""Putting words and their boxes into the lines of an ALTO or PAGE file."""

from jaxtrain.ocr._page_editing._copy import with_words
