"""Reading logs and side tables from files and frames, and writing tables back out."""
