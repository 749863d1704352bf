"""The steps of the lower packages strung together, and the results that Python users hold."""
