"""On Hydra's search path, the user's presets, recipes and site profiles come before the shipped conf/.

The plug-ins are registered by a call. In `hydra_plugins`, they would reach every Hydra program of the virtualenv.
"""

from pathlib import Path
from typing import Any, ClassVar

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from rlx.config.recipes import find_recipe, read_recipe, recipe_files
from rlx.config.sites import read_site, site_files
from rlx.config.store import CONF_DIR, USER_CONF_DIR, built_in_options
from rlx.config.yaml_files import read_yaml, yaml_files
from rlx.errors import UserError

_HEADER_BYTES = 512  # as far as Hydra looks for `# @package`
_USER = "user"  # the provider of the user's folders of presets


class FileConfigSource(file_config_source.FileConfigSource):
    """This is Hydra's source of preset files, with rlx's reader of YAML in place of OmegaConf's.

    It has the name of Hydra's class, since Hydra then leaves it in the registry when it looks for plug-ins.
    """

    def is_config(self, config_path: str) -> bool:
        if self.provider == _USER and config_path.removesuffix(".yaml") in ("config", "schema"):
            return False  # ./conf may also serve a Hydra program of the user's
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        group = config_path.rpartition("/")[0]
        if self.provider == _USER and path.stem in built_in_options(group):
            raise UserError(
                f"{path} has the name of a built-in option. Rename it, and build on that option with "
                f"`defaults: [{path.stem}]`."
            )
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = self._get_header_dict(file.read(_HEADER_BYTES))
        package = header["package"] or group.replace("/", ".")
        values = read_yaml(path, package.removeprefix("_global_").strip("."))
        if not isinstance(values, dict | list):
            raise UserError(f"{path} must hold keys, such as `clip_high: 0.3`.")
        if self.provider == _USER:
            self._check_bases(path, group, ())
        if package == "logger" and isinstance(values, dict):
            values = _below_its_logger(values, path.stem)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)

    def _check_bases(self, path: Path, group: str, extended_by: tuple[Path, ...]) -> None:
        """Hydra would follow presets that build on each other until Python's stack is full."""
        if path in extended_by:
            raise UserError(f"{path} extends itself. To build on a shipped preset, give yours another name.")
        values = read_yaml(path, group)
        defaults = values.get("defaults", []) if isinstance(values, dict) else []
        if not isinstance(defaults, list):
            raise UserError(f"{path}: `defaults:` must be a list, such as `defaults: [{defaults}, _self_]`.")
        for entry in defaults:
            if group and isinstance(entry, str) and (base := self._file(f"{group}/{entry}")):
                self._check_bases(base, group, (*extended_by, path))

    def _file(self, config_path: str) -> Path | None:
        stem = Path(self.path, config_path.removesuffix(".yaml").removesuffix(".yml"))
        found = yaml_files(path for path in stem.parent.glob("*") if path.stem == stem.name and path.is_file())
        return found[-1] if found else None


def _below_its_logger(preset: dict[str, Any], name: str) -> dict[str, Any]:
    """Several loggers may be on, so a preset's keys go below the logger that it builds on, or below its own name."""
    keys = {key: value for key, value in preset.items() if key != "defaults"}
    defaults = {"defaults": preset["defaults"]} if "defaults" in preset else {}
    bases = [entry for entry in preset.get("defaults", []) if entry in built_in_options("logger")]
    if len(bases) == 1 and keys and bases[0] not in keys:
        return defaults | {bases[0]: keys}
    return defaults | {name: keys} if "_target_" in keys else preset


class RecipeAndSiteSource(ConfigSource):
    """This source gives Hydra recipes/ as the group `recipe`, and sites/ as the group `site`."""

    @staticmethod
    def scheme() -> str:
        return "rlx"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "recipe", "site")

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        if config_path.startswith("site/"):
            values, package = read_site(path), "cluster"
        else:
            values, package = _without_search_path(read_recipe(path)), "_global_"
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if not config_path:
            return [] if results_filter is ObjectType.CONFIG else ["recipe", "site"]
        files = recipe_files() if config_path == "recipe" else site_files()
        return [] if results_filter is ObjectType.GROUP else sorted(files)

    def _file(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        if group == "recipe":
            return find_recipe(name)
        return site_files().get(name) if group == "site" else None


def _without_search_path(recipe: dict[str, Any]) -> dict[str, Any]:
    """Hydra takes a search path only from the command line, where `overrides.with_search_path` has put it."""
    if "hydra" in recipe:
        recipe["hydra"].pop("searchpath", None)
    return recipe


class UserSearchPath(SearchPathPlugin):
    """This plug-in puts the user's files on the search path."""

    config_dir: ClassVar[str | None] = None  # Hydra's --config-dir, which wins over ./conf

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        is_rlx = any(entry.path == str(CONF_DIR) for entry in search_path.get_path())
        for folder in (USER_CONF_DIR, self.config_dir):
            if is_rlx and folder and Path(folder).is_dir() and not CONF_DIR.samefile(folder):
                search_path.prepend(_USER, f"file://{Path(folder).absolute()}")
        search_path.prepend("rlx", "rlx://")


def register_search_path(config_dir: str | None = None) -> None:
    UserSearchPath.config_dir = config_dir
    Plugins.instance().register(RecipeAndSiteSource)
    Plugins.instance().register(UserSearchPath)
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource
