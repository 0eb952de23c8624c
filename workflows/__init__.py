"""Ready workflows. `veles-lite list` shows them."""
