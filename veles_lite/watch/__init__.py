"""A status page for headless runs. It only reads their folders."""
