"""Stands for SGLang's compiled kernels, which have no CPU wheel. Their names can be imported, and fail when called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed.")

    return absent
