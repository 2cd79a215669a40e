"""Opens the networks of drafters, and reads their configs in each published format."""
