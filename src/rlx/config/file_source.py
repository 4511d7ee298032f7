"""Has Hydra read the files of its search path, such as presets under `--config-dir`, as rlx reads a recipe."""

from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from rlx.config.yaml_files import read_yaml
from rlx.errors import UserError

_HEADER_BYTES = 512  # as far as Hydra looks for `# @package`


class FileConfigSource(file_config_source.FileConfigSource):
    """It has the name of Hydra's class, since Hydra then leaves it in the registry when it looks for plug-ins."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = self._get_header_dict(file.read(_HEADER_BYTES))
        package = header["package"] or config_path.rpartition("/")[0].replace("/", ".")
        values = read_yaml(path, package.removeprefix("_global_").strip("."))
        if not isinstance(values, dict | list):
            raise UserError(f"{path} must hold keys, such as `clip_high: 0.3`.")
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", OmegaConf.create(values), header)


def register_file_source() -> None:
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource
