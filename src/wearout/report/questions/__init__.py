"""The fatigue report's four questions: whether users tire, where, what it costs, and what to do now."""
