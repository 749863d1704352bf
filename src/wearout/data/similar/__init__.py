"""Near-duplicate items, found from their embeddings. They give the key `similar`."""
