"""The layers: each with its forward and backward pass, on numpy and as launches."""
