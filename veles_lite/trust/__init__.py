"""No driver is taken on trust: it passes a selftest before its first use, and each program is tried before it runs."""
