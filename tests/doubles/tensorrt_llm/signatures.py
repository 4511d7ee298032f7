import functools
import inspect
import json
from pathlib import Path

SPEC = json.loads(Path(__file__).with_name("api.json").read_text())
API = SPEC["api"]


def signature(params):
    return inspect.Signature(
        inspect.Parameter(
            param["name"],
            getattr(inspect.Parameter, param["kind"]),
            **({} if param["required"] or "VAR" in param["kind"] else {"default": param.get("default")}),
        )
        for param in params
    )


def bind(params, args, kwargs):
    """The arguments by name, with the documented defaults. Raises TypeError as the real signature would."""
    bound = signature(params).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def listed(name):
    """A class whose public methods must be in the list, and are called as it says."""

    def check(cls):
        for attribute, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not attribute.startswith("_"):
                entry = API[name]["methods"].get(attribute) or API[API[name]["bases"][0]]["methods"][attribute]
                assert inspect.iscoroutinefunction(method) == entry["async"], attribute
                setattr(cls, attribute, _checked(method, entry["params"]))
        return cls

    return check


def _checked(method, params):
    @functools.wraps(method)
    def call(self, *args, **kwargs):
        bind(params, args, kwargs)
        return method(self, *args, **kwargs)

    return call


class Fields:
    def __init_subclass__(cls, name, inherited=()):
        cls._fields = [*inherited, *API[name]["fields"]]
        cls.__signature__ = signature(cls._fields)

    def __init__(self, **kwargs):
        vars(self).update(bind(self._fields, (), kwargs))
