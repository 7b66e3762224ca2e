"""Received bytes become a batch of tensors, on the host or on a GPU."""
