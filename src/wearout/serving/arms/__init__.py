"""Live experiments: several models and policies on one store, each serving its own share of the users."""
