"""What PyTorch needs to know about our ops, and every patch to it."""
