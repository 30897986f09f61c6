"""ZeRO strategies for PyTorch Lightning."""
