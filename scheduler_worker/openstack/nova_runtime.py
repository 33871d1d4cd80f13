"""Making Nova's own code usable in this process."""

import functools
import importlib
from collections.abc import Sequence
from unittest import mock

from oslo_config import cfg
from oslo_service import backend
from oslo_utils import netutils

from scheduler_worker.model.errors import ConfigError


def load_nova(conf: cfg.ConfigOpts, needs_database: bool = False) -> None:
    """Import Nova, and have its global CONF read our files. Opens no connection."""
    files = [f"--config-file={path}" for path in conf.config_file]
    folders = [f"--config-dir={path}" for path in conf.config_dirs]
    _load((*files, *folders))
    if needs_database and not cfg.CONF.api_database.connection:
        raise ConfigError("[api_database] connection: must be set; pass nova.conf as --config-file")


@functools.cache
def _load(arguments: Sequence[str]) -> None:
    # Left to choose, oslo.service would take eventlet.
    backend.init_backend(backend.BackendType.THREADING)
    try:
        # Nova finds a default for `my_ip`, which no scheduler uses, by probing a route.
        with mock.patch.object(netutils, "get_my_ipv4", return_value="127.0.0.1"):
            importlib.import_module("nova.objects").register_all()
            config = importlib.import_module("nova.config")
    except ModuleNotFoundError as error:
        raise ConfigError(f"Nova must be installed in the same environment: {error}") from None
    config.parse_args(["nova-scheduler", *arguments], default_config_files=[])
