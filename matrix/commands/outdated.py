"""`narrowbench outdated`."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from packaging.version import Version

from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments import index_releases
from narrowbench.matrix.catalog.environments.release_locks import package_of
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.reports.tables.table import Table


@dataclass(frozen=True)
class PinStatus:
    """The fields are public, as the JSON."""

    vendor: str
    package: str | None
    default: str
    newest: str | None = None
    outdated: bool = False
    environment: str | None = None  # The newest release's name.
    error: str | None = None


def show_outdated(matrix: Matrix, form: str) -> int:
    """Show each vendor's default beside its newest release.

    Give the exit status, which is 0 however old the defaults are.
    """
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(_standing, matrix.select([])))
    errors = [item.error for item in found if item.error]
    if errors and not any(item.newest for item in found):
        raise SetupError(errors[0])
    if form == "json":
        print(json.dumps(list(map(asdict, found)), indent=1))
    else:
        terminal.show_tables([_table(found)])
    for error in errors:
        terminal.say(f"narrowbench: {error}")
    return int(bool(errors))


def _standing(env: Environment) -> PinStatus:
    if (package := package_of(env)) is None:
        return PinStatus(env.vendor, None, env.version)
    try:
        newest = index_releases.newest(package).public
    except SetupError as error:
        return PinStatus(env.vendor, package, env.version, error=str(error))
    is_newer = Version(newest) > Version(env.version)
    return PinStatus(env.vendor, package, env.version, newest, is_newer, f"{env.vendor}-{newest}")


def _table(found: list[PinStatus]) -> Table:
    rows = [
        [
            item.vendor,
            item.default,
            item.newest or "unknown",
            f"narrowbench run {item.vendor} {item.environment} --rounds 3" * item.outdated,
        ]
        for item in found
    ]
    caption = "A newer release may not install. `narrowbench lock ENV` finds out in seconds."
    headers = ["Vendor", "Default", "Newest", "To measure the upgrade"]
    return Table("Releases", headers, rows, caption=caption * any(x.outdated for x in found))
