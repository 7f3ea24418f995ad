"""Parquet and Arrow files, and folders of Parquet with Hive's `column=value` partitions."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from jaxtrain._base import InputError, JaxtrainError, check_memory
from jaxtrain._tables._frames import arrow_table
from jaxtrain._tables._table import Table
from jaxtrain._text import File

PARQUET, ARROW = (".parquet", ".pq"), (".arrow", ".feather")
_BYTES_A_CELL = 4


def read_columnar(file: File) -> Table:
    import pyarrow.parquet

    with explaining(file.name), pa.OSFile(str(file.path)) as source:
        if file.suffix in ARROW:
            is_stream = source.read_at(6, 0) != b"ARROW1"
            source.seek(0)
            reader = pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)
            return arrow_table(reader.read_all(), file.name)
        names = [x.name for x in pyarrow.parquet.read_schema(source) if not x.type.num_fields]
        parquet = pyarrow.parquet.ParquetFile(source, read_dictionary=names)
        _check_size(file.name, parquet.metadata.num_rows * len(names))
        return arrow_table(parquet.read(use_threads=False), file.name)


def read_partitioned(folder: File, parts: list[Path]) -> Table:
    """Read the files `parts`, which are relative to `folder`. Its partitions are the `keys`."""
    import pyarrow.dataset

    keys = tuple(dict.fromkeys(x.partition("=")[0] for part in parts for x in part.parent.parts))
    # As text, or the id 007 would become 7.
    hive = pyarrow.dataset.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
    paths = [str(folder.path / part) for part in parts]
    with explaining(folder.name):
        schemas = [x.physical_schema for x in pyarrow.dataset.dataset(paths).get_fragments()]
        fields = pa.unify_schemas(schemas, promote_options="permissive")
        schema = pa.schema([*hive.schema, *(x for x in fields if x.name not in keys)])
        dataset = pyarrow.dataset.dataset(
            paths, schema, partitioning=hive, partition_base_dir=str(folder.path)
        )
        _check_size(folder.name, dataset.count_rows() * len(schema))
        table = arrow_table(dataset.to_table(), folder.name)
    return dataclasses.replace(table, keys=keys, pieces=keys, untyped=frozenset(keys))


def _check_size(name: str, cells: int) -> None:
    check_memory(_BYTES_A_CELL * cells, f"Reading {name}", "Give a part of it.")


@contextlib.contextmanager
def explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (JaxtrainError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet or Arrow ({error}). Copy it again."
        ) from None
