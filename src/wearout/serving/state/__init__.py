"""Live state in a store: each user's events, and each item's counts and attributes. See `layout` first."""
