"""The options that say where a job runs and how much memory it may use, for the command and for Python."""

from collections.abc import MutableMapping
from dataclasses import dataclass, fields
from typing import Any, Self

from wearout.runtime.options import option


@dataclass(frozen=True)
class Resources:
    memory: Any = option(
        None,
        "--memory",
        "SIZE",
        "The memory to stay within, as in 6GB; it also sets the size of the training sample. "
        "By default most of what is free, and up to 10 million rows are trained on.",
    )
    spill_dir: Any = option(
        None, "--spill-dir", "DIR", "Where a log that exceeds the memory is kept (TMPDIR, else /var/tmp)."
    )
    spark: Any = option(
        None, "--spark", "MASTER", "Work on Spark, as in 'local[8]', yarn or spark://HOST:7077."
    )

    @classmethod
    def taken_from(cls, keywords: MutableMapping[str, Any]) -> Self:
        """Remove these options from a caller's keywords."""
        return cls(**{field.name: keywords.pop(field.name, None) for field in fields(cls)})
