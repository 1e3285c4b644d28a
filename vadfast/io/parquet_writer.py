"""Writes a Parquet file, stored as the one that was read is."""

import io
import re
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

# Arrow reads these types as plain bytes, and cannot write them. The values are Parquet's ConvertedType.
_ANNOTATIONS = {"ENUM": 4, "BSON": 20, "INTERVAL": 21}
_CODECS = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4"}


class Storage(NamedTuple):
    """What a Parquet file states and an Arrow schema does not."""

    compression: str = "snappy"
    utc_times: bool = False
    annotations: tuple[tuple[str, str], ...] = ()  # a leaf column's path, and its type

    @classmethod
    def of(cls, about: pq.FileMetaData) -> "Storage":
        leaves = [about.schema.column(place) for place in range(about.num_columns)]
        chunks = map(about.row_group(0).column, range(len(leaves))) if about.num_row_groups else ()
        codecs = [_CODECS.get(chunk.compression, chunk.compression.lower()) for chunk in chunks] or ["snappy"]
        times = [str(leaf.logical_type) for leaf in leaves if leaf.logical_type.type == "TIME"]
        return cls(
            max(sorted(set(codecs)), key=codecs.count),
            all("isAdjustedToUTC=true" in each for each in times),
            tuple((leaf.path, leaf.converted_type) for leaf in leaves if leaf.converted_type in _ANNOTATIONS),
        )


class ParquetWriter:
    """`file` is open for reading too."""

    def __init__(self, file: BinaryIO, schema: pa.Schema, storage: Storage) -> None:
        self._file, self._annotations = file, dict(storage.annotations)
        # Filled floats seldom repeat, and looking for repeats would be most of the cost of writing.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        self._writer = pq.ParquetWriter(
            file,
            schema,
            use_dictionary=repeating,
            compression=storage.compression,
            write_time_adjusted_to_utc=storage.utc_times,
        )

    def write(self, table: pa.Table) -> None:
        if len(table):
            self._writer.write_table(table)

    def close(self) -> None:
        self._writer.close()

    def annotate(self) -> None:
        """Puts the annotations that Arrow left out into the closed file's footer."""
        if not self._annotations:
            return
        file, schema = self._file, pq.read_metadata(self._file).schema
        file.seek(-8, io.SEEK_END)  # a file ends with the footer, its length and PAR1
        start = file.seek(-8 - int.from_bytes(file.read(4), "little"), io.SEEK_END)
        footer, position = bytearray(file.read()[:-8]), 0
        # The footer is in Thrift's compact form, and lists the leaves first. A field opens with a byte that
        # has the step from the last field's number, and its type. Here 3 is the repetition, 4 the name, 6 the
        # annotation and 9 an id, and a 0 ends the leaf.
        for leaf in map(schema.column, range(len(schema))):
            name = leaf.name.encode()
            pattern = (
                rb"[\x15\x25][\0\2\4]\x18[\x80-\xff]*[\0-\x7f]" + re.escape(name) + rb"(?=[\0\x25\x55\x6c])"
            )
            if not (found := re.compile(pattern).search(footer, position)):
                break
            position = found.end()
            if leaf.path in self._annotations and footer[position] in (0, 0x55):
                following = 0x35 if footer[position] else 0
                code = 2 * _ANNOTATIONS[self._annotations[leaf.path]]  # zigzag
                footer[position : position + 1] = (0x25, code, following)
        file.seek(start)
        file.write(footer + len(footer).to_bytes(4, "little") + b"PAR1")
