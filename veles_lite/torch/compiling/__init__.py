"""The backend of `torch.compile`. Unlike the package around it, its modules import PyTorch."""
