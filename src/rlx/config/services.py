"""In the keys of an environment or a judge, `{service.NAME}` stands for the URLs of a job's service."""

import os
import re
from typing import TypeVar

from rlx.config.schema import Config
from rlx.config.secrets import map_texts
from rlx.errors import UserError

T = TypeVar("T")


def service_variable(name: str) -> str:
    return f"RLX_SERVICE_{name.upper()}"


def with_services(section: T, config: Config) -> T:
    """Only what is built sees the addresses, so a resume on other nodes is no change."""

    def address(match: re.Match[str]) -> str:
        name = match[1]
        if urls := os.environ.get(service_variable(name)):
            return urls
        if config.cluster.submit and name in config.cluster.services:  # not yet in the job
            return match[0]
        raise UserError(
            f"A key names {match[0]}, which nothing provides. Describe it in cluster.services under "
            f"cluster=slurm, or start it yourself and set {service_variable(name)} to its URL."
        )

    return map_texts(section, lambda text: re.sub(r"\{service\.(\w+)\}", address, text))
