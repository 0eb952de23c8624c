"""`from_torch`: a PyTorch module as a layer, which needs no PyTorch once it is made."""
