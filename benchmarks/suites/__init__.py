"""One module a suite. Its docstring is the help, and `run()` yields its figures."""
