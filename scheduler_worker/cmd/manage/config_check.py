"""The command `scheduler-manage config check`."""

import contextlib
from collections.abc import Sequence

import msgspec
from oslo_config import cfg

from scheduler_worker.bus.rpc import transport
from scheduler_worker.cmd.agent.settings import read_settings
from scheduler_worker.cmd.config_check import Finding, findings
from scheduler_worker.cmd.manage.base import Arguments, Row
from scheduler_worker.cmd.manage.flavors import read_flavors
from scheduler_worker.cmd.manage.listing import Listing
from scheduler_worker.cmd.worker.assembly import CONFIG_CHECKS, check_ledger
from scheduler_worker.conf import Fault, InvalidOptions
from scheduler_worker.model.errors import ConfigError, InvalidRequest, OptionFault
from scheduler_worker.model.text import counted
from scheduler_worker.service.configuration import load_engine


class CheckConfig(Listing):
    """Find bad values, unknown plug-ins and ignored options. Exits 1 on any finding."""

    columns = ("file", "option", "problem")

    def rows(self, args: Arguments) -> list[Row]:
        found = self._findings()
        self.exit_status = int(bool(found))
        return [msgspec.structs.asdict(finding) for finding in found]

    def summary(self, rows: Sequence[Row]) -> list[str]:
        return [f"{counted(len(rows), 'finding')}." if rows else "No findings."]

    def _findings(self) -> list[Finding]:
        found: list[Finding] = []

        # This is passed to `load` as a check, so that it runs even if some value is bad.
        def collect_findings(conf: cfg.ConfigOpts) -> None:
            if not (conf.config_file or conf.config_dirs):
                raise ConfigError("found no config file to check: pass --config-file")
            engine = None
            # If the engine cannot be loaded, one of the earlier checks has already said why.
            with contextlib.suppress(ConfigError):
                engine = load_engine(conf)
            found.extend(findings(conf, engine))

        try:
            self.app.load_config(
                transport.check_config,
                check_ledger,
                read_settings,
                *CONFIG_CHECKS,
                _check_flavors,
                collect_findings,
            )
        except InvalidOptions as error:
            return [*map(_finding, error.located), *found]
        except ConfigError as error:  # A file could not be read at all.
            return list(map(Finding, error.faults))
        return found


def _check_flavors(conf: cfg.ConfigOpts) -> None:
    """A worker does not check this as it starts, since it can schedule without the file."""
    try:
        if path := conf.capacity.flavors_file:
            read_flavors(path)
    except InvalidRequest as fault:
        raise ConfigError(OptionFault("capacity", "flavors_file", str(fault))) from None


def _finding(fault: Fault) -> Finding:
    return Finding(fault.problem, fault.option, fault.file) if fault.file else Finding(fault.text)
