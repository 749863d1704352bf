"""The live state of users and items, kept in any store."""
