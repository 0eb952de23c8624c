"""The built-in layers, and what traces a layer's `forward`."""
