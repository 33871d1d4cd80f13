"""The options, and the loading of config files."""

import importlib
import pkgutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from oslo_config import cfg, iniparser
from oslo_log import log

from scheduler_worker.model.errors import ConfigError

PROJECT = "scheduler-worker"


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """The `OPTIONS` of this package's modules, by section, as oslo-config-generator wants them."""
    sections: dict[str, list[cfg.Opt]] = {}
    for found in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
        for section, options in getattr(importlib.import_module(found.name), "OPTIONS", {}).items():
            sections.setdefault(section, []).extend(options)
    return list(sections.items())


def load(argv: Sequence[str], *checks: Callable[[cfg.ConfigOpts], object]) -> cfg.ConfigOpts:
    """Read the command line and the files that it names.

    Raises one ConfigError for all the bad values and for whatever the `checks` raise.
    """
    conf = cfg.ConfigOpts()
    log.register_options(conf)
    for section, options in list_opts():
        conf.register_opts(options, group=None if section == "DEFAULT" else section)
    try:
        conf(list(argv), project=PROJECT)
    except (cfg.Error, UnicodeError, OSError) as error:
        raise ConfigError(_why_unreadable(error)) from None

    faults = list(_bad_values(conf))
    for check in checks:
        try:
            check(conf)
        except ConfigError as error:
            faults.extend(error.faults)
    if faults:
        raise ConfigError(*faults)
    return conf


def _why_unreadable(error: Exception) -> str:
    """oslo.config would quote the bad line, password and all, or not even name the file."""
    cause = error.__context__
    if isinstance(error, cfg.ConfigFileParseError) and isinstance(cause, iniparser.ParseError):
        has_mark = (cause.line or "").startswith("\ufeff")
        problem = "starts with a byte-order mark; save the file without" if has_mark else cause.msg
        return f"{error.config_file}, line {cause.lineno}: {problem}"
    if isinstance(error, UnicodeDecodeError):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(parser := frame.f_locals.get("self"), cfg.ConfigParser):
                # The error holds only the block that was being decoded.
                content = Path(parser.filename).read_bytes()
                line = content.count(b"\n", 0, content.find(error.object) + error.start) + 1
                problem = f"is not valid in the locale's encoding, {error.encoding}"
                return f"{parser.filename}, line {line}: {problem}"
    return str(error)


def _bad_values(conf: cfg.ConfigOpts) -> Iterator[str]:
    for section, options in list_opts():
        group = None if section == "DEFAULT" else section
        for option in options:
            try:
                (conf[group] if group else conf)[option.dest]
            except (cfg.Error, ValueError) as error:
                detail = str(error).split(": ", 1)[-1]
                # A value that runs on into an indented line may have swallowed a secret one.
                if option.secret or "\n" in detail or r"\n" in detail:
                    detail = "cannot be read"
                yield f"[{section}] {option.name}: {detail}"
                # With the default in its place, the remaining checks can still run.
                conf.set_override(option.dest, option.default, group)
