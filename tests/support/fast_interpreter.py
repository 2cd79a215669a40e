"""Spares Triton's interpreter work that has no effect. It is about half of the interpreter's time."""

import dataclasses

from triton.runtime import interpreter


def skip_idle_work(monkeypatch):
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # Each integer operation is redone in 64 bits, for an assertion that is then dropped.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_in_this_launch = set()

    def patch_once(function):
        """A launch patches the language and undoes that at its end. Each call of a device function patches it again."""
        if function.__module__ in patched_in_this_launch:
            return None
        patched_in_this_launch.add(function.__module__)
        return patch_language(function)

    def launch_afresh(self, *arguments, **named):
        patched_in_this_launch.clear()
        try:
            return launch(self, *arguments, **named)
        finally:
            patched_in_this_launch.clear()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
