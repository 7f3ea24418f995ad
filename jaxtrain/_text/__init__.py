"""Users' files as bytes, text and YAML. It is apart from `_tables`, so that it needs no pandas."""

from jaxtrain._text._columns import in_columns
from jaxtrain._text._text_files import ENCODING_HELP, check_encoding, decode, encoding_of, read_text
from jaxtrain._text._unpacking import File, count_unpacked, read_bytes, unpacked
from jaxtrain._text._yaml import parse_setting, read_yaml
