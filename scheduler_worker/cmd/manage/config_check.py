"""scheduler-manage config check"""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
from oslo_config import cfg

from scheduler_worker.cmd.manage.base import Arguments, Listing, Row
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.rpc import transport
from scheduler_worker.service.assembly import CONFIG_CHECKS, build_driver
from scheduler_worker.service.config_check import Finding, ignored_options, unenforced_groups


class CheckConfig(Listing):
    """Find bad values, unknown plug-ins and ignored options. Exits 1 on any finding."""

    columns = ("file", "option", "problem")

    def rows(self, args: Arguments) -> list[Row]:
        findings = self._findings()
        self.exit_status = int(bool(findings))
        return [msgspec.structs.asdict(finding) for finding in findings]

    def produce_output(self, parsed_args: Arguments, column_names: Sequence[str], data: Any) -> int:
        if data or parsed_args.formatter != "table":
            return super().produce_output(parsed_args, column_names, data)
        self.say("No findings.")
        return 0

    def _findings(self) -> list[Finding]:
        findings: list[Finding] = []

        # As a check of `load`, it runs even if a value is bad.
        def look_closer(conf: cfg.ConfigOpts) -> None:
            if not (conf.config_file or conf.config_dirs):
                raise ConfigError("found no config file to check: pass --config-file")
            with contextlib.suppress(ConfigError):  # which an earlier check has raised
                findings.extend(unenforced_groups(conf, build_driver(conf)))
            findings.extend(ignored_options(conf))

        try:
            self.app.load_config(transport.check_config, *CONFIG_CHECKS, look_closer)
        except ConfigError as error:
            return [*map(Finding, error.faults), *findings]
        return findings
