"""Users' text and YAML files. It is apart from `_tables`, so that it needs no pandas."""

from jaxtrain._text._text_files import decode, encoding_of, read_bytes, read_text, unpack
from jaxtrain._text._yaml import read_yaml
