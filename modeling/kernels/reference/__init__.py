"""The torch definitions."""
