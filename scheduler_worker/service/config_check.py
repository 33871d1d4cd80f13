"""Finds settings that load without complaint, and yet do not do what their author meant.

A nova.conf is a valid config file, so in Nova's sections only a scheduler's names are judged.
"""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from oslo_config import cfg

from scheduler_worker.conf import list_opts
from scheduler_worker.engine.driver import Driver
from scheduler_worker.filters.named_rules import NamedRuleFilter
from scheduler_worker.filters.pool_files import read_rules
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.text import printable
from scheduler_worker.model.value import Value

LOG = logging.getLogger(__name__)

# In any other section, Nova or a library has options that the scheduler does not know.
_OWN_SECTIONS = (
    *("scheduler", "filter_scheduler", "solver_scheduler", "metrics", "dynamic_aggregates"),
    *("host_cache", "ledger", "prometheus", "agent", "nova_bridge"),
)
# Names that mean something else in other sections of a nova.conf.
_COMMON_NAMES = frozenset({"auth_plugin", "auth_type", "poll_interval", "report_interval"})
_HARD_POLICIES = ("affinity", "anti-affinity")
_SOFT_POLICIES = ("soft-affinity", "soft-anti-affinity")


class Finding(Value, frozen=True):
    """Never quotes an option's value, which may be a secret."""

    problem: str
    option: str = ""
    file: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.file, self.option, self.problem)))


def log_findings(conf: cfg.ConfigOpts, driver: Driver) -> None:
    for finding in (*ignored_options(conf), *unenforced_groups(conf, driver)):
        LOG.warning("Config check: %s", printable(str(finding)))


def ignored_options(conf: cfg.ConfigOpts) -> Iterator[Finding]:
    """Call it once the plug-ins are loaded, as they may register options of their own."""
    names = _Names(conf)
    for path in _files(conf):
        sections: dict[str, dict[str, list[str]]] = {}
        cfg.ConfigParser(path, sections).parse()
        for written, options in sections.items():
            section = written if written == "DEFAULT" else written.lower()
            for name, values in options.items():
                problems = names.judge(section, name), names.judge_value(section, name, values[-1])
                for problem in filter(None, problems):
                    yield Finding(problem, f"[{written}] {name}", path)


def unenforced_groups(conf: cfg.ConfigOpts, driver: Driver) -> Iterator[Finding]:
    enforced = {policy for plugin in driver.plugins for policy in plugin.policies}
    # A driver that uses no weighers has no way to honour a soft policy.
    for policy in _HARD_POLICIES + (_SOFT_POLICIES if driver.weighers else ()):
        if policy not in enforced:
            yield Finding(
                f"nothing enforces server groups with the policy {policy}, so their requests "
                f"fail: enable {driver.enforcer(policy)}"
            )
    rules_file = conf.dynamic_aggregates.rules_file
    types = {plugin.rule_type for plugin in driver.plugins if isinstance(plugin, NamedRuleFilter)}
    try:
        rules = read_rules(rules_file)
    except ConfigError as error:  # which only an enabled filter would have raised at start
        yield from map(Finding, error.faults)
        return
    for rule in rules.values():
        if rule.status == "enabled" and rule.type not in types:
            problem = f"nothing enforces the rule {rule.name!r}: enable a filter for {rule.type}"
            yield Finding(problem, file=rules_file)


def _files(conf: cfg.ConfigOpts) -> list[str]:
    in_directories = (sorted(Path(each).glob("*.conf")) for each in conf.config_dirs)
    named = [Path(each).expanduser() for each in conf.config_file or ()]
    return list(dict.fromkeys(str(path) for paths in (named, *in_directories) for path in paths))


class _Names:
    """Every name under which an option is read."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf
        self._current: dict[str, set[str]] = {}
        # Where each name belongs today, as "[section] name".
        self._homes: dict[str, list[str]] = {}
        self._accepted: set[tuple[str, str]] = set()
        for section, options in list_opts():
            for option in options:
                self._current.setdefault(section, set()).add(option.dest)
                old = [(o.group or section, o.name or option.dest) for o in option.deprecated_opts]
                self._accepted.update(old)
                for name in {option.dest, *(name for _, name in old)}:
                    self._homes.setdefault(name, []).append(f"[{section}] {option.dest}")

    def judge(self, section: str, name: str) -> str | None:
        """What is wrong with an option as a file has it. None if nothing, or if not ours."""
        if (section, name) in self._accepted or self._is_registered(section, name):
            return None
        meant_section = _closest(section, [*_OWN_SECTIONS, "DEFAULT"], 0.85)
        if meant_section in _OWN_SECTIONS:
            return self._judge_in_own(meant_section, name, is_misspelt=meant_section != section)
        if section != "DEFAULT" and meant_section:
            return "is ignored: the section is spelt [DEFAULT]"
        # One word, such as `workers` or `timeout`, could be anyone's option.
        if name in self._homes and "_" in name and name not in _COMMON_NAMES:
            return self._misplaced(name)
        if meant := _closest(name, self._current.get(section, set()) - {name}, 0.92):
            return f"is ignored: did you mean {meant}?"
        return None

    def judge_value(self, section: str, name: str, value: str) -> str | None:
        """What a value has swallowed: oslo.config reads on to the next line that is flush left."""
        for other in re.findall(r"\n(\w+)\s*=", value):
            if other in self._homes:
                return f"takes the indented {other} below as part of its value: remove the indent"
        is_ours = name in self._current.get(section, ()) or (section, name) in self._accepted
        if is_ours and re.search(r"(^|\s)#|\s;\s", value):
            return "takes the comment after it as part of its value: give that a line of its own"
        return None

    def _judge_in_own(self, section: str, name: str, is_misspelt: bool) -> str:
        if name in self._current[section]:
            return f"is ignored: the section is spelt [{section}]"
        if name in self._homes:
            return self._misplaced(name)
        if meant := _closest(name, self._current[section], 0.8):
            return f"is ignored: did you mean {f'[{section}] ' if is_misspelt else ''}{meant}?"
        if meant := _closest(name, self._homes, 0.85):
            return f"is ignored: did you mean {' or '.join(self._homes[meant])}?"
        return "is ignored: this scheduler has no such option"

    def _misplaced(self, name: str) -> str:
        return f"is ignored in this section: move it to {' or '.join(self._homes[name])}"

    def _is_registered(self, section: str, name: str) -> bool:
        if section == "DEFAULT":
            return name in self._conf
        group = self._conf[section] if section in set(self._conf) else None
        return isinstance(group, cfg.ConfigOpts.GroupAttr) and name in group


def _closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower().replace("-", "_"), by_lower, 1, cutoff)
    return by_lower[close[0]] if close else None
