"""What a job may use. The command's options and the Python keywords both derive from these fields."""

from collections.abc import MutableMapping
from dataclasses import dataclass, fields
from typing import Any, Self

from wearout.runtime.options import option


@dataclass(frozen=True)
class Resources:
    memory: Any = option(
        None, "--memory", "SIZE", "The memory to stay within, as in 6GB; by default a share of what is free."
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
