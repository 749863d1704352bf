"""The papers' raw analyses: click rates by one or two columns, with no adjustment."""
