"""The modules that users call: compiled expressions, losses and their reports."""
