"""Which devices may run a version: what its options allow, and where its memory bases are."""

from app.errors import OptionError
from app.services.records import Version
from app.workers.cluster import Cluster, Device


def allowed(cluster: Cluster, version: Version) -> list[list[Device]]:
    """By its options alone. Raises OptionError if the server has no such device."""
    return cluster.tiers(version.options.values.device, version.options.values.precision)


def tiers(cluster: Cluster, version: Version) -> list[list[Device]]:
    """Each tier gets work only while no device of an earlier one is healthy."""
    by_options = allowed(cluster, version)
    if version.anchor is None:
        return by_options
    device = cluster.device(version.anchor)
    if not any(device in tier for tier in by_options):
        raise OptionError(
            f"The graph {version.graph!r} has memory bases on the device {device}, where its "
            "options do not let it run. DELETE those first.",
            "wrong_memory_type",
        )
    return [[device]]


def keeps_to_one(version: Version) -> bool:
    """Runs that write shared variables take turns, so a second device would only idle."""
    values = version.options.values
    return bool(values.write_variables) and values.state == "shared"
