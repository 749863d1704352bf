"""The schema, what values mean, and the validated `Log` with the steps that build, split and sample it."""
