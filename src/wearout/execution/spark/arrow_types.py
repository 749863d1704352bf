"""The Arrow schema in which Spark hands a table to Python, on every supported version of PySpark."""

import inspect

import pyarrow as pa
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType


def arrow_schema(schema: StructType) -> pa.Schema:
    """Instants are in UTC. Raises `PySparkTypeError` for a type that Arrow cannot carry."""
    if "timezone" in inspect.signature(to_arrow_schema).parameters:
        return to_arrow_schema(schema, timezone="UTC")
    return to_arrow_schema(schema)  # Older versions, such as 3.5 and 4.0, always use UTC.
