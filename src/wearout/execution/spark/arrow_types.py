"""Converting schemas between Spark and Arrow, on every supported version of PySpark."""

import inspect

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType


def arrow_schema(schema: StructType) -> pa.Schema:
    """Instants are in UTC. Raises `PySparkTypeError` for a type that Arrow cannot carry."""
    if "timezone" in inspect.signature(to_arrow_schema).parameters:
        return to_arrow_schema(schema, timezone="UTC")
    return to_arrow_schema(schema)  # Older versions, such as 3.5 and 4.0, always use UTC.


def spark_schema(schema: pa.Schema) -> StructType:
    """A time without a zone stays without one."""
    return from_arrow_schema(pa.schema(map(_with_plain_lists, schema)), prefer_timestamp_ntz=True)


def _with_plain_lists(column: pa.Field) -> pa.Field:
    """Polars writes large lists, which Spark 3.5 does not know."""
    kind = column.type
    if pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_with_plain_lists(kind.value_field))
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_with_plain_lists, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_with_plain_lists(kind.key_field), _with_plain_lists(kind.item_field))
    return column.with_type(kind)
