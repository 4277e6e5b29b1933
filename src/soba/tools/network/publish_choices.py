"""Which ports the user wants published."""


class PublishChoices:
    """The setting `network.publish`, and what the user has changed during the session."""

    def __init__(self, setting: bool | tuple[int, ...]) -> None:
        self._all = setting is True
        self._ports = {} if isinstance(setting, bool) else dict.fromkeys(setting, True)

    def __contains__(self, port: int) -> bool:
        return self._ports.get(port, self._all)

    def __bool__(self) -> bool:
        return self._all or any(self._ports.values())

    def set(self, port: int, *, wanted: bool) -> None:
        """Publish a port, or not, for the rest of the session."""
        self._ports[port] = wanted
