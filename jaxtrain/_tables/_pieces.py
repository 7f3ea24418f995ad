"""Reading a Parquet or Arrow file a piece at a time, however it was cut when it was written."""

import dataclasses
import functools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from jaxtrain._tables._frames import arrow_table
from jaxtrain._tables._parquet import ARROW, explaining
from jaxtrain._tables._table import Table
from jaxtrain._text import File

_BYTES_A_CELL = 8
_BUFFER = 1 << 16  # For each column. Without one, Arrow reads a row group whole.


@dataclasses.dataclass(frozen=True)
class ColumnarFile:
    """A *cell* is one value, also within a list."""

    file: File

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """Its rows, and about how many cells it has."""
        import pyarrow.parquet

        with explaining(self.file.name):
            if self.file.suffix in ARROW:
                sizes = [(x.num_rows, x.nbytes // _BYTES_A_CELL) for x in self._arrow(2**40, None)]
            else:
                with pa.OSFile(str(self.file.path)) as source:
                    metadata = pyarrow.parquet.read_metadata(source)
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                sizes = [(group.num_rows, _cells_in(group)) for group in groups]
        return sum(rows for rows, _ in sizes), sum(cells for _, cells in sizes)

    def pieces(self, cells: int, columns: Sequence[str] | None = None) -> Iterator[Table]:
        """Yield tables of about so many cells, with those of the `columns` that the file has."""
        read = self._arrow if self.file.suffix in ARROW else self._parquet
        with explaining(self.file.name):
            names, first = None, 0
            if columns is not None:
                for head in read(1, None):
                    labels = arrow_table(pa.table(head), self.file.name)
                    stored = dict(zip(labels.columns, head.schema.names, strict=True))
                    names = [stored[found] for found in map(labels.find, columns) if found]
                    break
            for batch in read(cells, names):
                table = arrow_table(pa.table(batch), self.file.name)
                yield dataclasses.replace(table, place=functools.partial(_row_from, first))
                first += batch.num_rows

    def _parquet(self, cells: int, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet

        with pa.OSFile(str(self.file.path)) as source:
            parquet = pyarrow.parquet.ParquetFile(source, buffer_size=_BUFFER, pre_buffer=False)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            widest = max(_cells_in(group, names) / max(group.num_rows, 1) for group in groups)
            rows = max(int(cells / max(widest, 1)), 1)
            yield from parquet.iter_batches(rows, columns=names, use_threads=False)

    def _arrow(self, cells: int, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        """The file is mapped, so a batch of any size can be sliced, unless it is compressed."""
        with self.file.path.open("rb") as stream:
            if not stream.peek(1):
                raise OSError("it is empty")
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[:6] == b"ARROW1":
            reader = pa.ipc.open_file(pa.py_buffer(mapped))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(pa.py_buffer(mapped))
        for whole in batches:
            batch = whole if names is None else whole.select(names)
            rows = max(_BYTES_A_CELL * cells * batch.num_rows // max(batch.nbytes, 1), 1)
            for start in range(0, batch.num_rows, rows):
                yield batch.slice(start, min(rows, batch.num_rows))
                if hasattr(mmap, "MADV_DONTNEED"):  # Or all that was read counts as in use.
                    mapped.madvise(mmap.MADV_DONTNEED)


def _row_from(first: int, row: int) -> str:
    return f"row {first + row + 1}"


def _cells_in(group: Any, names: list[str] | None = None) -> int:
    """Count those of a Parquet row group, in these columns or in all."""
    leaves = list(map(group.column, range(group.num_columns)))
    if names is not None:
        stems = {name.partition(".")[0] for name in names}
        leaves = [leaf for leaf in leaves if leaf.path_in_schema.partition(".")[0] in stems]
    return sum(leaf.num_values for leaf in leaves)
