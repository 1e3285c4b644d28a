import pyarrow.compute as pc
import pytest

from tests.io.texts import opened
from vadfast.io import writers


@pytest.fixture
def read(tmp_path):
    def read(text, name="in.csv", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return opened(path, **options)

    return read


@pytest.fixture
def fill(tmp_path):
    def fill(source, fills, name="out.csv"):
        writers.check_holds([tmp_path / name], source)
        with writers.writing(tmp_path / name, source) as write:
            for block in source.blocks():
                table = block.table
                for column, value in fills.items():
                    values = pc.fill_null(table[column], value)
                    table = table.set_column(table.column_names.index(column), column, values)
                write(block, table)
        return (tmp_path / name).read_bytes()

    return fill
