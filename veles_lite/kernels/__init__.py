"""Launches: describing, compiling and binding them."""
