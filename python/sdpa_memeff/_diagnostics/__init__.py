"""Seeing what ran, whether it helped, and whether the installation works."""
