"""Finds settings that load without complaint, and yet do not do what their author meant.

A nova.conf is a valid config file, so in Nova's sections only a scheduler's names are judged.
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

if TYPE_CHECKING:  # an agent has no use for numpy
    from scheduler_worker.engine.engine import Engine

LOG = logging.getLogger(__name__)

# In any other section, Nova or a library has options that the scheduler does not know.
_OWN_SECTIONS = (
    *("scheduler", "filter_scheduler", "solver_scheduler", "metrics", "dynamic_aggregates"),
    *("host_cache", "ledger", "prometheus", "agent", "nova_bridge", "nova_plugins"),
)
# Names that mean something else in other sections of a nova.conf.
_COMMON_NAMES = frozenset(
    {"auth_plugin", "auth_section", "auth_type", "poll_interval", "report_interval"}
)
_PLUGIN_SECTIONS = ("scheduler", "filter_scheduler", "solver_scheduler", "metrics")
_NO_SUCH_OPTION = "is ignored: this scheduler has no such option"
_OF_WEIGHING = re.compile(r"weight_classes|\w+_weight_multiplier|host_subset_size|shuffle_best_\w+")
_ZONE_KEY = "availability_zone"


class Finding(Value, frozen=True):
    """Never quotes an option's value, which may be a secret."""

    problem: str
    option: str = ""
    file: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.file, self.option, self.problem)))


def log_findings(conf: cfg.ConfigOpts, engine: "Engine | None" = None) -> None:
    """A program that loads no plug-ins has no `driver`."""
    for finding in findings(conf, engine):
        LOG.warning("Config check: %s", printable(str(finding)))


def findings(conf: cfg.ConfigOpts, engine: "Engine | None") -> Iterator[Finding]:
    if engine:
        yield from _unenforced_groups(conf, engine)
    names = _Names(conf)
    for each in written_options(conf):
        section, name = each.section, each.name
        misnamed = names.judge(section, name)
        if misnamed == _NO_SUCH_OPTION and section in _PLUGIN_SECTIONS and not engine:
            misnamed = None  # a plug-in may register it
        misread = names.judge_value(section, name, each.value) or _judge_meaning(conf, each)
        unused = names.judge_use(section, name) or names.judge_repeats(each)
        for problem in filter(None, (misnamed, misread, unused)):
            yield Finding(problem, f"[{each.heading}] {name}", each.file)


def _judge_meaning(conf: cfg.ConfigOpts, written: Written) -> str | None:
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
                    "is ignored: with ssl_ca_file, transport_url must call each broker "
                    "by a name that is in its certificate"
                )
        case "nova_plugins", "python" if written.value:
            if conf.nova_plugins.timeout >= conf.ledger.timeout:
                return (
                    "a plug-in that hangs will fail other requests too: "
                    "set [nova_plugins] timeout below [ledger] timeout"
                )
    return None


def _unenforced_groups(conf: cfg.ConfigOpts, engine: "Engine") -> Iterator[Finding]:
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
    except ConfigError as error:  # which only an enabled filter would have raised at start
        yield from map(Finding, error.faults)
        return
    for rule in rules.values():
        if rule.status == "enabled" and rule.type not in types:
            problem = f"nothing enforces the rule {rule.name!r}: enable a filter for {rule.type}"
            yield Finding(problem, file=rules_file)


class _Names:
    """Every name under which an option is read."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf
        self._current: dict[str, set[str]] = {}
        # Where each name belongs today, as "[section] name".
        self._homes: dict[str, list[str]] = {}
        # Today's section and name of our options, by those and by former ones.
        self._accepted: dict[tuple[str, str], tuple[str, str]] = {}
        # The libraries' options too.
        self._options: dict[tuple[str, str], cfg.Opt] = {}
        for group, options in *library_options().items(), (None, log_options()):
            self._options |= {
                n: each for each in options for n in names_of(group or "DEFAULT", each)
            }
        for section, options in list_opts():
            for option in options:
                self._current.setdefault(section, set()).add(option.dest)
                names = names_of(section, option)
                self._options |= dict.fromkeys(names, option)
                self._accepted |= dict.fromkeys(names, (section, option.dest))
                for name in {name for _, name in names}:
                    self._homes.setdefault(name, []).append(f"[{section}] {option.dest}")

    def judge(self, section: str, name: str) -> str | None:
        """What is wrong with an option as a file has it. None if nothing, or if not ours."""
        if (section, name) in self._options or self._is_registered(section, name):
            return None
        meant_section = closest(section, [*_OWN_SECTIONS, "DEFAULT"], 0.85)
        if meant_section in _OWN_SECTIONS:
            return self._judge_in_own(meant_section, name, is_misspelt=meant_section != section)
        if section != "DEFAULT" and meant_section:
            return "is ignored: the section is spelt [DEFAULT]"
        # One word, such as `workers` or `timeout`, could be anyone's option.
        if name in self._homes and "_" in name and name not in _COMMON_NAMES:
            return self._misplaced(name)
        known = (n for (s, n), option in self._options.items() if (s, n) == (section, option.dest))
        if meant := closest(name, known, 0.92):
            return f"is ignored: did you mean {meant}?"
        return None

    def judge_repeats(self, written: Written) -> str | None:
        option = self._options.get((written.section, written.name))
        if option and not option.multi and set(written.earlier) - {written.value}:
            return "is given more than once in this file, and only the last counts"
        return None

    def judge_use(self, section: str, name: str) -> str | None:
        """Whether the option is of another driver than the one in use."""
        section, name = self._accepted.get((section, name), ("", ""))
        driver = self._conf.scheduler.driver.rpartition(".")[2].lower()
        if "solver" not in driver and section == "solver_scheduler":
            return "is ignored: [scheduler] driver is not solver_scheduler"
        if section == "filter_scheduler" and _OF_WEIGHING.fullmatch(name):
            if "solver" in driver and "soft_" not in name:
                return "is ignored by the solver, which goes by scheduler_solver_costs"
            if "base" in driver:
                return "is ignored by base_scheduler, which does no weighing"
        return None

    def judge_value(self, section: str, name: str, value: str) -> str | None:
        """What a value has swallowed: oslo.config reads on to the next line that is flush left."""
        for other in re.findall(r"\n(\w+)\s*=", value):
            if other in self._homes:
                return f"takes the indented {other} below as part of its value: remove the indent"
        if (section, name) in self._accepted and re.search(r"(^|\s)#|\s;\s", value):
            return "takes the comment after it as part of its value: give that a line of its own"
        return None

    def _judge_in_own(self, section: str, name: str, is_misspelt: bool) -> str:
        if name in self._current[section]:
            return f"is ignored: the section is spelt [{section}]"
        if name in self._homes:
            return self._misplaced(name)
        if meant := closest(name, self._current[section], 0.8):
            return f"is ignored: did you mean {f'[{section}] ' if is_misspelt else ''}{meant}?"
        if meant := closest(name, self._homes, 0.85):
            return f"is ignored: did you mean {' or '.join(self._homes[meant])}?"
        return _NO_SUCH_OPTION

    def _misplaced(self, name: str) -> str:
        return f"is ignored in this section: move it to {' or '.join(self._homes[name])}"

    def _is_registered(self, section: str, name: str) -> bool:
        if section == "DEFAULT":
            return name in self._conf
        group = self._conf[section] if section in set(self._conf) else None
        return isinstance(group, cfg.ConfigOpts.GroupAttr) and name in group
