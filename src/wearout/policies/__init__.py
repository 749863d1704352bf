"""Rules that limit what a user is shown, their file, and the engine that applies them to any ranker."""
