"""From an operation graph to launches. Each pass reads one graph and gives another; executable.py has their order."""
