"""Builders for tests of the batch solver."""

from tests.support.builders import Cloud, report


def abc(**fields_by_host):
    """Hosts A, B and C, with 8, 4 and 2 GB of RAM."""
    sizes = {"A": 8192, "B": 4096, "C": 2048}
    return [
        report(host, **{"memory_mb": size} | fields_by_host.get(host, {}))
        for host, size in sizes.items()
    ]


def solver_cloud(*reports, solver=None, constraints=None, costs=None, config=None, **options):
    """Other keyword arguments are options of `[solver_scheduler]`."""
    chosen = {
        "scheduler_host_solver": solver,
        "scheduler_solver_constraints": constraints,
        "scheduler_solver_costs": costs,
    }
    sections = {"scheduler": {"driver": "solver_scheduler"}, "solver_scheduler": chosen | options}
    return Cloud(*reports, config=sections | (config or {}))
