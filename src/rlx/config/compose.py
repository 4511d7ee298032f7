"""This module turns overrides into a checked Config, through `hydra.compose`. Nothing here reads the command line."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.basecontainer import BaseContainer

from rlx.config import overrides
from rlx.config.check import check
from rlx.config.interpolation import register_arithmetic
from rlx.config.layers import config_sources_of
from rlx.config.schema import Config, flatten
from rlx.config.search_path import register_search_path
from rlx.config.sites import site_files
from rlx.config.store import CONF_DIR, register_schemas
from rlx.errors import UserError, suggest

log = logging.getLogger(__name__)

_private_singletons: dict[type, Singleton] = {}  # kept from one call to the next, since filling them takes a while


def register(config_dir: str | None = None) -> None:
    """Tell Hydra of rlx's schemas, search path and resolvers. `config_dir` is a further folder of presets."""
    register_schemas()
    register_search_path(config_dir)
    register_arithmetic()


def load_config(arguments: Sequence[str]) -> Config:
    """Return the checked config of one run, from overrides in Hydra's grammar."""
    register()
    with overrides.plain_errors(), _composed(overrides.with_search_path(arguments)) as composed:
        return checked_config(composed, HydraConfig.get())


def unchecked_values(arguments: Sequence[str]) -> dict[str, Any]:
    """Return what Hydra composes from these overrides, by dotted key and with its interpolations as they are."""
    register()
    with overrides.plain_errors(), _composed(overrides.with_search_path(arguments)) as composed:
        return flatten(cast(dict[str, Any], OmegaConf.to_container(composed)))


@contextmanager
def private_hydra() -> Iterator[None]:
    """Give the block a Hydra of its own, since the caller may be a Hydra program with other groups and resolvers."""
    hydras_configs = ConfigStore.instance().repo["hydra"]
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    Singleton._instances, BaseContainer._resolvers = _private_singletons, dict(resolvers)
    try:
        if "hydra" not in (store := ConfigStore.instance()).repo:
            store.repo["hydra"] = copy.deepcopy(hydras_configs)
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = instances, resolvers


def with_site(arguments: Sequence[str]) -> list[str]:
    """Return the overrides, with the choice of the site profile that the run would get. This is for Hydra's --cfg."""
    with _composed(arguments) as composed:
        return _with_site(arguments, composed, HydraConfig.get())


def checked_config(composed: DictConfig, job: Any, member: str = "") -> Config:
    """Check what Hydra composed. `job` is its `hydra` node, and `member` the run's folder within a sweep's.

    The key `cluster.site` chooses an option of the group `site`, so a run that has a profile is composed again.
    """
    arguments = overrides.all_of_job(job)
    if (completed := _with_site(arguments, composed, job)) != arguments:
        again = compose(job.job.config_name, completed, return_hydra_config=True)
        OmegaConf.copy_cache(composed, again)  # ${now:...} keeps its value
        with open_dict(again):
            job = again.pop("hydra")
        composed = again
    config_sources = config_sources_of(job)
    overrides.refuse_hydra_folders(config_sources.keys_in_files)
    return check(composed, config_sources, member)


@contextmanager
def as_current_job(composed: DictConfig) -> Iterator[None]:
    """Move the `hydra` node of a config to `HydraConfig`, as Hydra does for a job, so that `${hydra:...}` resolves."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(composed)
    with open_dict(composed):
        del composed["hydra"]
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


@contextmanager
def _composed(arguments: Sequence[str]) -> Iterator[DictConfig]:
    with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        composed = compose("config", list(arguments), return_hydra_config=True)
        with as_current_job(composed):
            yield composed


def _with_site(arguments: Sequence[str], composed: DictConfig, job: Any) -> list[str]:
    chosen = job.runtime.choices.get("site")
    if not getattr(OmegaConf.get_type(composed, "cluster") if "cluster" in composed else None, "submit", None):
        if chosen:
            log.warning("site=%s has no effect without cluster=slurm.", chosen)
        return [*arguments, "~site"] if chosen else list(arguments)
    named, sites = composed.cluster.get("site"), site_files()
    if named and chosen and named != chosen:
        raise UserError(f"cluster.site={named} and site={chosen} choose different profiles. Remove one.")
    if named and named not in sites:
        raise UserError(f"cluster.site={named}: there is no sites/{named}.yaml. {suggest(named, sites)}")
    name = named or "default"
    if chosen or name not in sites:
        return list(arguments)
    # What the user adds with + may now exist already.
    forced = [f"+{argument}" if argument.startswith("+cluster.") else argument for argument in arguments]
    return [*forced, f"site={overrides.quoted(name)}"]
