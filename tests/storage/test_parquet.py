from datetime import UTC

import pyarrow as pa
import pyarrow.parquet as pq
from arro3.core import Schema
from hypothesis import given
from hypothesis import strategies as st

from faultline.storage.parquet import encode_parquet

SCHEMA = pa.schema(
    [
        ("uri", pa.string()),
        ("score", pa.float64()),
        ("scored_at", pa.timestamp("us", "UTC")),
        ("regions", pa.list_(pa.struct([("x", pa.int32())]))),
    ],
    metadata={"faultline.format": "1"},
)
ROWS = st.fixed_dictionaries(
    {"uri": st.text()},
    optional={
        "score": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "scored_at": st.datetimes(timezones=st.just(UTC)),
        "regions": st.lists(st.fixed_dictionaries({"x": st.integers(0, 2**31 - 1)}), max_size=3),
        "day": st.dates(),
    },
)


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_pyarrow_reads_the_table_that_it_would_have_written(rows):
    table = pq.read_table(pa.BufferReader(encode_parquet(rows, Schema.from_arrow(SCHEMA))))
    assert table.equals(pa.Table.from_pylist(rows, SCHEMA))
    assert table.schema.metadata == SCHEMA.metadata
