"""A hook for oslo-config-generator."""

from oslo_config import cfg
from oslo_messaging import set_transport_defaults
from oslo_messaging._drivers.impl_rabbit import rabbit_opts

from scheduler_worker.rpc import transport


def show_our_defaults() -> None:
    """Where we change a default of oslo.messaging, have the sample config show ours."""
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[], use_env=False)
    transport.check_config(conf)
    set_transport_defaults(conf.control_exchange)
    cfg.set_defaults(rabbit_opts, **conf[transport.RABBIT])
