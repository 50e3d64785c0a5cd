"""The errors of `mesh.util.state`, under Ray's names."""

from mesh.exceptions import MeshError

__all__ = ["DataSourceUnavailable", "RayStateApiException", "ServerUnavailable"]


class RayStateApiException(MeshError):
    """A question about the cluster has no whole answer."""


class DataSourceUnavailable(RayStateApiException):
    """A living node did not answer. `raise_on_missing_output=False` gives what the others said."""


class ServerUnavailable(RayStateApiException, ConnectionError):
    """The cluster was not found, or its GCS did not answer."""


class _BadQuestion(RayStateApiException, ValueError):
    """A filter, limit or id makes no sense."""
