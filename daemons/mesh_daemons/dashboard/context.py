"""What every group of routes is given."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Context:
    gcs_address: str  # `host:port`, or an ipc address.
    secret: str

    def __repr__(self) -> str:
        return f"<dashboard of {self.gcs_address}>"
