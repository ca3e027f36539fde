"""Graphs of commands, lowered onto streams."""
