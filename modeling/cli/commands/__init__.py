"""One module a command. Its docstring is the help; `add_arguments(parser)` and `run(arguments)` are the rest."""
