"""Loads config files. The other modules of this package declare the options, as `OPTIONS`."""

import argparse
import contextlib
import functools
import importlib.metadata
import os
import pkgutil
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from oslo_config import cfg, iniparser
from oslo_log import log

from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.model.options import is_set

PROJECT = "scheduler-worker"

_DOLLAR = "a $ starts the name of another option; write $$ for the sign itself"
_PLAINER_ERRORS = {
    "invalid literal for int": "write a whole number, with no unit",
    "could not convert string to float": "write a number as in 1.5, with no unit",
}


class Written(NamedTuple):
    """An option as it is written in a config file."""

    file: str
    heading: str
    name: str
    value: str
    # If the file repeats the option, these are the values before the last.
    earlier: list[str]

    @property
    def section(self) -> str:
        return self.heading if self.heading == "DEFAULT" else self.heading.lower()


class Fault(NamedTuple):
    """One thing that is wrong with the config."""

    # This is the whole message, as the check gave it.
    text: str
    # If a file sets the option that is at fault, these are the option as "[section] name", the
    # message without that option, and the file.
    option: str = ""
    problem: str = ""
    file: str = ""

    def __str__(self) -> str:
        return f"{self.text} (in {self.file})" if self.file else self.text


class InvalidOptions(ConfigError):
    """The config files could be read, but they have faults. `located` says where each one is."""

    def __init__(self, located: Sequence[Fault]) -> None:
        super().__init__(*map(str, located))
        self.located = located


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Returns the `OPTIONS` of this package's modules by section, for oslo-config-generator."""
    sections: dict[str, list[cfg.Opt]] = {}
    for found in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
        for section, options in getattr(importlib.import_module(found.name), "OPTIONS", {}).items():
            sections.setdefault(section, []).extend(options)
    return list(sections.items())


@functools.cache
def log_options() -> list[cfg.Opt]:
    (listing,) = importlib.metadata.distribution("oslo.log").entry_points.select(name="oslo.log")
    return [option for _, options in listing.load()() for option in options]


def load(
    argv: Sequence[str], *checks: Callable[[cfg.ConfigOpts], object], like_nova: bool = False
) -> cfg.ConfigOpts:
    """Read the command line and the files that it names.

    Where it names none, ours are looked for or, with `like_nova`, those of nova-scheduler.
    Raises one ConfigError for all the bad values and for whatever the `checks` raise.
    """
    # oslo.config ends the process if a file has a bad value for an option that is also a
    # command-line flag, as the logging options are.
    # So the files are first read without those flags.
    conf, faults = _read(
        _file_flags(argv), lambda conf: conf.register_opts(log_options()), like_nova
    )
    if not faults:
        conf, faults = _read(argv, log.register_options, like_nova)
    # The checks see the default in place of a bad value, so what they say of it would be untrue.
    replaced = {_option_of(fault) for fault in faults} - {None}
    for check in checks:
        try:
            check(conf)
        except ConfigError as error:
            faults.extend(each for each in error.causes if _option_of(each) not in replaced)
    if faults:
        raise InvalidOptions([_locate(fault, conf) for fault in faults])
    return conf


def _option_of(fault: str | OptionFault) -> tuple[str, str] | None:
    return (fault.section, fault.name) if isinstance(fault, OptionFault) else None


def _read(
    argv: Sequence[str], add_log_options: Callable[[cfg.ConfigOpts], None], like_nova: bool
) -> tuple[cfg.ConfigOpts, list[str | OptionFault]]:
    """Returns the options, and a fault for each bad value. Raises if a file cannot be read."""
    conf = cfg.ConfigOpts()
    add_log_options(conf)
    ours = {None if section == "DEFAULT" else section: each for section, each in list_opts()}
    for group, options in ours.items():
        conf.register_opts(options, group)
    project, program = ("nova", "nova-scheduler") if like_nova else (PROJECT, None)
    try:
        conf(list(argv), project, program, f"{PROJECT} {importlib.metadata.version(PROJECT)}")
    except (cfg.Error, UnicodeError, OSError) as error:
        raise ConfigError(_why_unreadable(error)) from None
    faults: list[str | OptionFault] = []
    logging_options = [option for option in log_options() if option.dest in conf]
    for group, options in (None, logging_options), *ours.items():
        for option in options:
            if fault := check_value(conf, group, option, option.default):
                faults.append(fault)
                # With the default in its place, the remaining checks can still run.
                conf.set_override(option.dest, option.default, group)
    return conf, faults


def _file_flags(argv: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-file", "--config-dir")
    _, others = parser.parse_known_args(argv)
    return [each for each in argv if each not in others]


def register(conf: cfg.ConfigOpts, group: str | None, options: Iterable[cfg.Opt]) -> None:
    """Registers options, skipping any that are registered already, even with another default."""
    for option in options:
        with contextlib.suppress(cfg.DuplicateOptError):
            conf.register_opt(option, group)


def file_arguments(conf: cfg.ConfigOpts) -> list[str]:
    """Returns the arguments with which another ConfigOpts would read the same files."""
    return [f"{flag}={path}" for flag, path in _files_and_directories(conf)]


def _files_and_directories(conf: cfg.ConfigOpts) -> list[tuple[str, str]]:
    """Returns each that was read, after its flag. Those found by default were read first."""
    files = [("--config-file", path) for path in conf.config_file or ()]
    directories = [("--config-dir", path) for path in conf.config_dirs or conf.config_dir or ()]
    location = conf.get_location("config_file")
    are_files_named = location and location.location.is_user_controlled
    return directories + files if are_files_named and not conf.config_dirs else files + directories


def written_options(conf: cfg.ConfigOpts) -> Iterator[Written]:
    """Yields the options of every config file. Of two with one name, the later is in force."""
    read = (
        sorted(Path(each).glob("*.conf")) if flag == "--config-dir" else [Path(each).expanduser()]
        for flag, each in _files_and_directories(conf)
    )
    for path in dict.fromkeys(str(path) for paths in read for path in paths):
        sections: dict[str, dict[str, list[str]]] = {}
        cfg.ConfigParser(path, sections).parse()
        for heading, options in sections.items():
            for name, (*earlier, value) in options.items():
                yield Written(path, heading, name, value, earlier)


def names_of(section: str, option: cfg.Opt) -> set[tuple[str, str]]:
    """Returns each (section, name) under which the option is read, deprecated ones included."""
    every = (cfg.DeprecatedOpt(None), *option.deprecated_opts)
    return {(each.group or section, (each.name or option.dest).replace("-", "_")) for each in every}


def _source(conf: cfg.ConfigOpts, section: str, name: str) -> Written | None:
    """Finds the environment variable or the line that sets an option, under any of its names."""
    if (variable := f"OS_{section}__{name}".upper()) in os.environ:
        return Written(f"${variable}", section, name, os.environ[variable], [])
    ours = (each for each in dict(list_opts()).get(section, ()) if each.dest == name)
    names = {(section, name)}.union(*(names_of(section, each) for each in ours))
    found = [each for each in written_options(conf) if (each.section, each.name) in names]
    return found[-1] if found else None


def _locate(fault: str | OptionFault, conf: cfg.ConfigOpts) -> Fault:
    """Finds the file to mend, if the fault is that of an option which a file sets."""
    if isinstance(fault, OptionFault) and (source := _source(conf, fault.section, fault.name)):
        return Fault(str(fault), f"[{fault.section}] {fault.name}", fault.problem, source.file)
    return Fault(str(fault))


def _why_unreadable(error: Exception) -> str:
    """Says which file and line cannot be read.

    oslo.config's own message would quote the line, password and all, or not even name the file.
    """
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


def check_value(
    conf: cfg.ConfigOpts, group: str | None, option: cfg.Opt, default: object
) -> OptionFault | None:
    """Returns what is wrong with an option's value, or None.

    oslo.config reads an empty number as None, so this also resets such an option to `default`.
    """
    section, name = group or "DEFAULT", option.dest
    try:
        value = (conf[group] if group else conf)[name]
    except (cfg.Error, ValueError) as error:
        return OptionFault(section, name, _why_bad(option, _source(conf, section, name), error))
    if value is None and default is not None and is_set(conf, group, name):
        conf.set_override(name, default, group)
    return None


def _why_bad(option: cfg.Opt, source: Written | None, error: Exception) -> str:
    # A value that runs on into an indented line may have swallowed a secret one.
    has_dollar = isinstance(error, cfg.NoSuchOptError)
    if option.secret or not source or "\n" in source.value:
        return f"cannot be read: {_DOLLAR}" if has_dollar else "cannot be read"
    reason = str(error).rpartition(" is not valid: ")[2]
    if has_dollar:
        reason = _DOLLAR
    for original, plain in _PLAINER_ERRORS.items():
        reason = plain if reason.startswith(original) else reason
    return f"{source.value!r} is not valid: {reason}"
