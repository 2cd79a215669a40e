"""Which requests run in each step, and how far each has come."""
