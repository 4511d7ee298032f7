"""Carries the user's modules to another process as they were, so that an edit during a run changes nothing."""

import importlib.abc
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType

_LIBRARIES = tuple(
    f"{folder}/"
    for folder in (Path(__file__).parents[1], sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
)


@dataclass(frozen=True)
class Source:
    """A source is the path and the content of a module's file, as they were when it was read."""

    path: str
    text: bytes


@dataclass(frozen=True)
class UserModules:
    """These are the user's modules as they were when a run began, and the folders in which it looked for modules."""

    sources: Mapping[str, Source]
    search_path: Sequence[str]

    def install(self) -> None:
        """From now on, this process imports them as they were."""
        sys.path += [folder for folder in self.search_path if folder not in sys.path]  # last, to hide no library
        import_from(self.sources)


def imported_sources(known: Collection[str] = ()) -> dict[str, Source]:
    """Return the source of each imported module that is no installed library, by name.

    Those that are `known` are left out.
    """
    sources = {}
    for name, module in list(sys.modules.items()):
        if name in known or not issubclass(type(module), ModuleType):
            continue
        spec = object.__getattribute__(module, "__dict__").get("__spec__")  # getattr would wake a lazy module
        if not isinstance(spec, importlib.machinery.ModuleSpec) or spec.name != name:
            continue
        path = spec.origin or ""
        if is_user_source(path):
            sources[name] = Source(path, Path(path).read_bytes())
    return sources


def is_user_source(path: str) -> bool:
    """Return whether this is a Python file outside rlx and the installed libraries."""
    return path.endswith(".py") and not path.startswith(_LIBRARIES) and Path(path).is_file()


def import_from(sources: Mapping[str, Source]) -> None:
    """From now on, these modules are imported from their given source and not from the disk."""
    sys.meta_path.insert(0, _SourceFinder(sources))


class _SourceFinder(importlib.abc.MetaPathFinder):
    """This import hook finds the modules whose sources it was given."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if source := self._sources.get(fullname):
            return importlib.util.spec_from_file_location(fullname, source.path, loader=_SourceLoader(fullname, source))
        return None


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """This loader compiles a given source, and does not read the file."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source.text, self._source.path, "exec", dont_inherit=True)
