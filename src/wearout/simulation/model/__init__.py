"""The simulator's model of users, items and a production ranker, as compiled steps over NumPy records."""
