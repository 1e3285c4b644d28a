"""Messages name the arguments of whoever made the call."""

import numpy as np
import pyarrow as pa
import pytest

import vadfast
from vadfast.data.notices import command_line_terms


@pytest.mark.parametrize(
    ("values", "kinds", "in_python", "in_flags"),
    [
        ([1.0, np.inf], None, "^X is inf .* make it NaN, or mask it, if", "^the table is inf .* to --na if"),
        ([1.0, 2.0], {"b": "number"}, "^kinds names .* X has only", "^--kind names .* the table has only"),
        ([1.0, 2.0], {"a": "boolean"}, "^kinds makes", "^--kind makes"),
        ([1.0, 2.0], {"a": "passthrough"}, "by kinds.* kinds= over", "by --kind.* --kind NAME=KIND over"),
        ([np.nan, np.nan], None, "^X has no observed cell. If you gave", "^the table has no observed cell$"),
    ],
)
def test_the_command_lines_terms_hold_only_inside_the_block(values, kinds, in_python, in_flags):
    table = pa.table({"a": values})
    with pytest.raises(ValueError, match=in_flags), command_line_terms():
        vadfast.fit(table, kinds=kinds)
    with pytest.raises(ValueError, match=in_python):
        vadfast.fit(table, kinds=kinds)
