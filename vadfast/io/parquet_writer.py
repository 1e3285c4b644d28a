"""Writes a Parquet file, stored as the one that was read is."""

from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

_CODECS = {"SNAPPY", "GZIP", "BROTLI", "ZSTD", "LZ4", "UNCOMPRESSED"}  # Arrow only reads Hadoop's LZ4
# Arrow reads these types as plain bytes, and cannot write them.
_LOST_TYPES = {"BSON", "ENUM", "GEOGRAPHY", "GEOMETRY", "INTERVAL", "VARIANT"}
_UTC_TIME, _LOCAL_TIME = "Time(isAdjustedToUTC=true", "Time(isAdjustedToUTC=false"


def logical_types(schema: pq.ParquetSchema) -> set[str]:
    """As Arrow prints them, up to a second parameter. It shows a group's type only in the whole schema."""
    leaves = {str(leaf.logical_type).split(",")[0] for leaf in schema}
    return leaves | {"Variant"} if "(Variant(" in str(schema) else leaves


def lost_types(types: set[str]) -> list[str]:
    lost = _LOST_TYPES & {each.split("(")[0].upper() for each in types}
    if {_UTC_TIME, _LOCAL_TIME} <= types:  # Arrow has one setting for all of a file's times
        lost.add("TIME WITH TIME ZONE")
    return [f"type {each}" for each in sorted(lost)]


class Storage(NamedTuple):
    """What a Parquet file states and an Arrow schema does not."""

    compression: str = "SNAPPY"
    utc_times: bool = False

    @classmethod
    def of(cls, about: pq.FileMetaData, types: set[str]) -> "Storage":
        chunks = map(about.row_group(0).column, range(about.num_columns)) if about.num_row_groups else ()
        codecs = [chunk.compression for chunk in chunks if chunk.compression in _CODECS]
        usual = max(sorted(set(codecs)), key=codecs.count, default="SNAPPY")
        return cls(usual.replace("UNCOMPRESSED", "NONE"), _LOCAL_TIME not in types)


class ParquetWriter:
    """`file` is open for reading too."""

    def __init__(self, file: BinaryIO, schema: pa.Schema, storage: Storage) -> None:
        self._file, self._rows = file, 0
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
            self._rows += len(table)

    def close(self) -> None:
        self._writer.close()

    def check(self) -> None:
        """After `close`. The footer comes last, so a file that was cut short has none."""
        try:
            rows = pq.read_metadata(self._file).num_rows
        except pa.ArrowInvalid as error:
            raise OSError(f"it does not read back whole ({error})") from error
        if rows != self._rows:
            raise OSError(f"it reads back with {rows:,} of its {self._rows:,} rows")
