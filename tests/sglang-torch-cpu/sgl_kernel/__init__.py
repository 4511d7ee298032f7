"""Stands in for SGLang's compiled kernels, which it imports even where it then uses its own PyTorch versions."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return missing
