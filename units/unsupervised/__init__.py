"""Networks that learn without backpropagation."""
