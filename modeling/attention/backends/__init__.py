"""The built-in backends. The registry imports each one when it is chosen."""
