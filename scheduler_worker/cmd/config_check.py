"""Finds settings that load without an error, and yet do not do what their author meant.

A nova.conf is a valid config file for our programs. In the sections that belong to Nova or to a
library, an unknown option is therefore reported only if it looks like one that we read.
"""

import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from oslo_config import cfg
from oslo_utils.strutils import bool_from_string

from scheduler_worker.bus.rpc.transport import library_options
from scheduler_worker.conf import Written, list_opts, log_options, names_of, written_options
from scheduler_worker.engine.filters.pool_files import read_rules
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.policies import NOVAS_HARD_POLICIES, NOVAS_SOFT_POLICIES
from scheduler_worker.model.text import closest, printable
from scheduler_worker.model.value import Value

if TYPE_CHECKING:  # Importing the engine loads numpy, which the agent does not need.
    from scheduler_worker.engine.engine import Engine

LOG = logging.getLogger(__name__)

# In any other section, Nova or a library has options that the scheduler does not know.
_OWN_SECTIONS = (
    *("scheduler", "filter_scheduler", "solver_scheduler", "metrics", "dynamic_aggregates"),
    *("host_cache", "ledger", "prometheus", "agent", "nova_bridge", "nova_plugins", "load"),
    "capacity",
)
# These names of our options also name unrelated options in other sections of a nova.conf.
_COMMON_NAMES = frozenset(
    {"auth_plugin", "auth_section", "auth_type", "poll_interval", "report_interval"}
)
# Plug-ins may register options of their own in these sections.
_PLUGIN_SECTIONS = ("scheduler", "filter_scheduler", "solver_scheduler", "metrics")
_WEIGHER_OPTION = re.compile(
    r"weight_classes|\w+_weight_multiplier|host_subset_size|shuffle_best_\w+"
)
_ZONE_KEY = "availability_zone"


class Finding(Value, frozen=True):
    """One problem with the configuration. It never quotes a value that may be a secret."""

    problem: str
    option: str = ""
    file: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.file, self.option, self.problem)))


def log_findings(conf: cfg.ConfigOpts, engine: "Engine | None" = None) -> None:
    """Logs each of the `findings` as a warning."""
    for finding in findings(conf, engine):
        LOG.warning("Config check: %s", printable(str(finding)))


def findings(conf: cfg.ConfigOpts, engine: "Engine | None") -> Iterator[Finding]:
    """Yields every problem with the config files.

    A program that loads no plug-ins passes no `engine`, and the checks that need one are skipped.
    """
    if engine:
        yield from map(Finding, engine.config_warnings)
        yield from _unenforced_groups(conf, engine)
    checker = _OptionChecker(conf, plugins_are_loaded=engine is not None)
    for each in written_options(conf):
        section, name = each.section, each.name
        misnamed = checker.check_name(section, name)
        misread = checker.check_value(section, name, each.value) or _check_pitfalls(conf, each)
        unused = checker.check_driver(section, name) or checker.check_repeats(each)
        for problem in filter(None, (misnamed, misread, unused)):
            yield Finding(problem, f"[{each.heading}] {name}", each.file)


def _check_pitfalls(conf: cfg.ConfigOpts, written: Written) -> str | None:
    """Returns the problem if one of a few options has a value that is valid but misleading."""
    match written.section, written.name:
        case "agent", "labels":
            for key, value in conf.agent.labels.items():
                if re.search(r"[\s;][\w.-]+:", value):
                    return f"takes the next pair as part of the value of {key}: put a comma between"
                if key != _ZONE_KEY and closest(key, [_ZONE_KEY], 0.9):
                    return f"{key} sets no zone: did you mean {_ZONE_KEY}?"
        case "oslo_messaging_rabbit", "ssl_enforce_hostname_verification":
            if not bool_from_string(written.value, default=True):
                return (
                    "is ignored: transport_url must call each broker "
                    "by a name that is in its certificate"
                )
        case "load", "prometheus_url" if written.value:
            if not written.value.lower().startswith(("http://", "https://")):
                return "gives no load: it must begin with http:// or https://"
        case "load", "target_margin_percent":
            if conf.load.target_margin_percent >= conf.load.hot_percent:
                return "leaves relief no target: keep target_margin_percent below hot_percent"
        case "load", "poll_interval" | "stale_after" if conf.load.prometheus_url:
            if conf.load.poll_interval >= conf.load.stale_after:
                return "load will be unknown between readings: keep poll_interval below stale_after"
        case "nova_plugins", "python" if written.value:
            if conf.nova_plugins.timeout >= conf.ledger.timeout:
                return (
                    "a plug-in that hangs will fail other requests too: "
                    "set [nova_plugins] timeout below [ledger] timeout"
                )
    return None


def _unenforced_groups(conf: cfg.ConfigOpts, engine: "Engine") -> Iterator[Finding]:
    """Yields the server group policies and placement rules that no enabled plug-in enforces."""
    enforced = {policy for plugin in engine.plugins for policy in plugin.policies}
    # A driver that uses no weighers has no way to honour a soft policy.
    for policy in NOVAS_HARD_POLICIES + (NOVAS_SOFT_POLICIES if engine.weighers else ()):
        if policy not in enforced:
            yield Finding(
                f"nothing enforces server groups with the policy {policy}, so their requests "
                f"fail: enable {engine.driver.enforcer(policy)}"
            )
    rules_file = conf.dynamic_aggregates.rules_file
    types = {getattr(plugin, "rule_type", None) for plugin in engine.plugins}
    try:
        rules = read_rules(rules_file)
    except ConfigError as error:
        # The engine reads this file only if a filter for its rules is enabled.
        yield from map(Finding, error.faults)
        return
    for rule in rules.values():
        if rule.status == "enabled" and rule.type not in types:
            problem = f"nothing enforces the rule {rule.name!r}: enable a filter for {rule.type}"
            yield Finding(problem, file=rules_file)


class _OptionChecker:
    """Checks what a config file says against every name under which an option is read.

    Each `check_` method returns the problem in words, or None if it finds none.
    """

    def __init__(self, conf: cfg.ConfigOpts, *, plugins_are_loaded: bool) -> None:
        self._conf = conf
        self._plugins_are_loaded = plugins_are_loaded
        self._names_by_section: dict[str, set[str]] = {}
        # This maps each current or deprecated name to the "[section] name" to use for it today.
        self._locations: dict[str, list[str]] = {}
        # This maps each current or deprecated (section, name) of our options to the current one.
        self._current_name_of: dict[tuple[str, str], tuple[str, str]] = {}
        # This has the options by (section, name), including those of the libraries that we use.
        self._options: dict[tuple[str, str], cfg.Opt] = {}
        for group, options in *library_options().items(), (None, log_options()):
            self._options |= {
                n: each for each in options for n in names_of(group or "DEFAULT", each)
            }
        for section, options in list_opts():
            for option in options:
                self._names_by_section.setdefault(section, set()).add(option.dest)
                names = names_of(section, option)
                self._options |= dict.fromkeys(names, option)
                self._current_name_of |= dict.fromkeys(names, (section, option.dest))
                for name in {name for _, name in names}:
                    self._locations.setdefault(name, []).append(f"[{section}] {option.dest}")

    def check_name(self, section: str, name: str) -> str | None:
        """Finds an option that is misspelt, unknown or in the wrong section."""
        if (section, name) in self._options or self._is_registered(section, name):
            return None
        meant_section = closest(section, [*_OWN_SECTIONS, "DEFAULT"], 0.85)
        if meant_section in _OWN_SECTIONS:
            return self._check_own_name(meant_section, name, is_misspelt=meant_section != section)
        if section != "DEFAULT" and meant_section:
            return "is ignored: the section is spelt [DEFAULT]"
        # One word, such as `workers` or `timeout`, could be anyone's option.
        if name in self._locations and "_" in name and name not in _COMMON_NAMES:
            return self._misplaced(name)
        known = (n for (s, n), option in self._options.items() if (s, n) == (section, option.dest))
        if meant := closest(name, known, 0.92):
            return f"is ignored: did you mean {meant}?"
        return None

    def check_repeats(self, written: Written) -> str | None:
        """Finds a single-valued option to which one file gives several values."""
        option = self._options.get((written.section, written.name))
        if option and not option.multi and set(written.earlier) - {written.value}:
            return "is given more than once in this file, and only the last counts"
        return None

    def check_driver(self, section: str, name: str) -> str | None:
        """Finds an option that the configured scheduler driver does not read."""
        section, name = self._current_name_of.get((section, name), ("", ""))
        driver = self._conf.scheduler.driver.rpartition(".")[2].lower()
        if "solver" not in driver and section == "solver_scheduler":
            return "is ignored: [scheduler] driver is not solver_scheduler"
        if section == "filter_scheduler" and _WEIGHER_OPTION.fullmatch(name):
            if "solver" in driver and "soft_" not in name:
                return "is ignored by the solver, which goes by scheduler_solver_costs"
            if "base" in driver:
                return "is ignored by base_scheduler, which does no weighing"
        return None

    def check_value(self, section: str, name: str, value: str) -> str | None:
        """Finds a value that has swallowed a comment or the next option.

        oslo.config has no inline comments, and takes an indented line to continue the value above.
        """
        for other in re.findall(r"\n(\w+)\s*=", value):
            if other in self._locations:
                return f"takes the indented {other} below as part of its value: remove the indent"
        if (section, name) in self._current_name_of and re.search(r"(^|\s)#|\s;\s", value):
            return "takes the comment after it as part of its value: give that a line of its own"
        return None

    def _check_own_name(self, section: str, name: str, is_misspelt: bool) -> str | None:
        if name in self._names_by_section[section]:
            return f"is ignored: the section is spelt [{section}]"
        if name in self._locations:
            return self._misplaced(name)
        if meant := closest(name, self._names_by_section[section], 0.8):
            return f"is ignored: did you mean {f'[{section}] ' if is_misspelt else ''}{meant}?"
        if meant := closest(name, self._locations, 0.85):
            return f"is ignored: did you mean {' or '.join(self._locations[meant])}?"
        if section in _PLUGIN_SECTIONS and not self._plugins_are_loaded:
            return None  # A plug-in may register the option.
        return "is ignored: this scheduler has no such option"

    def _misplaced(self, name: str) -> str:
        return f"is ignored in this section: move it to {' or '.join(self._locations[name])}"

    def _is_registered(self, section: str, name: str) -> bool:
        if section == "DEFAULT":
            return name in self._conf
        group = self._conf[section] if section in set(self._conf) else None
        return isinstance(group, cfg.ConfigOpts.GroupAttr) and name in group
