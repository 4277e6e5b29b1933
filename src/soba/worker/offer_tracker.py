"""Keeps a grant's offers true as runtimes break, are mended, and gain or lose models."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Coroutine, Iterable

from soba.config.runtime_registry import runtime_entries
from soba.core.errors import SobaError
from soba.core.hub_protocol import DetectOffers
from soba.core.offers import MachineOffers, RuntimeOffer, UnavailableRuntime
from soba.runtimes.sign_in_state import sign_in_command, sign_in_state
from soba.worker import grant_policy
from soba.worker.default_models import chosen_model
from soba.worker.grants import Grant

_REFUSED_SECONDS = 30
"""How long credentials that were refused go untried, if they do not change."""
_WATCH_PAUSES = (1, 1, 2, 2, *[5] * 24, *[15] * 32)
"""The seconds between looks at a runtime that was lost. Then the regular detection is left."""
_ANSWER_SECONDS = 3
_MAX_ANSWERS = 32


class OfferTracker:
    """The runtimes that were last detected, less those that have failed since."""

    def __init__(
        self,
        grant: Grant,
        has_shell: bool,
        log: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called after each detection, and whenever `current` may differ."""
        self.answered: tuple[str, ...] = ()
        """The ids of the hub's latest `DetectOffers` that `current` takes account of."""
        self.granted: tuple[str, ...] = grant.runtimes
        """The ids of the runtimes that the grant covered when it was last looked at."""
        self._grant, self._has_shell, self._log, self._on_change = grant, has_shell, log, on_change
        self._found: dict[str, RuntimeOffer | UnavailableRuntime] = {}
        self._chosen: dict[str, str | None] = {}
        """The owner's choice of default model, from the settings that each offer was made with."""
        self._clock = itertools.count(1)
        self._known_at: dict[str, int] = {}
        """When the finding on each runtime was begun. A slower, earlier one cannot replace it."""
        self._refused: dict[str, tuple[object, float]] = {}
        """The runtimes whose credentials were refused: their sign-in then, and when to retry."""
        self._watched: set[str] = set()
        self._slow: set[str] = set()
        """The runtimes whose probe outlasted the last answer. The next does not wait for them."""
        self._tasks: set[asyncio.Task[None]] = set()

    def current(self) -> MachineOffers:
        """What can serve now, and why each other runtime cannot."""
        return MachineOffers(
            tuple(one for one in self._found.values() if isinstance(one, RuntimeOffer)),
            tuple(one for one in self._found.values() if isinstance(one, UnavailableRuntime)),
        )

    def chosen_models(self, offers: Iterable[RuntimeOffer]) -> dict[str, str]:
        """The default model that the owner has chosen, for each of `offers` that has one."""
        return {offer.id: model for offer in offers if (model := self._chosen.get(offer.id))}

    def is_offered(self, runtime_id: str) -> bool:
        """Whether a runtime can serve now, as far as is known."""
        return isinstance(self._found.get(runtime_id), RuntimeOffer)

    async def detect(self, only: Collection[str] | None = None) -> None:
        """Probe the grant's runtimes, or `only` those. On an error, offer nothing."""
        begun, grant = next(self._clock), self._grant
        try:
            config = grant_policy.load_owner_config()
            report = await grant_policy.detect_offers(grant, self._has_shell, only, config)
            chosen = {offer.id: chosen_model(config, offer.id) for offer in report.offers}
            order = grant_policy.granted_runtimes(grant, config)
        except SobaError as error:
            if only is None or self._found:
                self._log(f"Nothing is offered: {error}")
            self._found = {}
        else:
            if grant is not self._grant:  # the report is of terms that no longer hold
                await self.detect(only)
                return
            found, self.granted = _by_id(report), tuple(order)
            for name in [*found, *self._found.keys() - found] if only is None else only:
                if begun > self._known_at.get(name, 0):
                    self._known_at[name] = begun
                    self._chosen[name] = chosen.get(name)
                    self._store(name, self._unless_refused(found.get(name)))
            # Among equals, the hub chooses the first.
            self._found = {n: self._found[n] for n in [*order, *self._found] if n in self._found}
        self._on_change()

    def change_grant(self, grant: Grant) -> None:
        """Narrow the offers to a grant's new terms at once, and begin to detect what it adds."""
        self._grant, current = grant, self.current()
        # What was withheld only for not being granted has yet to be looked at.
        probed = tuple(one for one in current.withheld if one.id in self.granted)
        try:
            config = grant_policy.load_owner_config()
            self.granted = tuple(grant_policy.granted_runtimes(grant, config))
            found = MachineOffers(current.offers, probed)
            self._found = _by_id(grant_policy.apply_grant(config, grant, self._has_shell, found))
        except SobaError as error:
            self._log(f"Nothing is offered: {error}")
            self._found, self.granted = {}, ()
        for name in self.granted:
            if not self.is_offered(name):
                self.start_detecting(name)
        self._on_change()

    def start_detecting(self, runtime_id: str) -> None:
        """Begin to probe one runtime, so that its news does not wait for slower ones."""
        self._start(self.detect([runtime_id]))

    def answer(self, question: DetectOffers) -> None:
        """Begin to detect what a hub asks about. Its id then joins `answered`."""
        self._start(self._answer(question))

    def after_failure(self, runtime_id: str, code: str) -> None:
        """Withhold a runtime at once if this error code shows that it would fail the next run too.

        It is offered again when a probe finds it well. A probe cannot tell whether credentials
        would be accepted, so refused ones must first change, or rest.
        """
        if not self.is_offered(runtime_id):
            return
        if code == "auth":
            retry_at = time.monotonic() + _REFUSED_SECONDS
            self._refused[runtime_id] = _sign_in_state(runtime_id), retry_at
            unavailable = _refusal(runtime_id)
        elif code == "connection":
            fix = f"start its server, or see: soba provider show {runtime_id}"
            unavailable = UnavailableRuntime(runtime_id, "It cannot be reached.", fix)
        else:
            return
        self._known_at[runtime_id] = next(self._clock)
        self._store(runtime_id, unavailable)
        self._on_change()

    async def aclose(self) -> None:
        """End the probes that are under way."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _store(self, name: str, finding: RuntimeOffer | UnavailableRuntime | None) -> None:
        earlier = self._found.get(name)
        if finding is None and isinstance(earlier, RuntimeOffer):
            self._log(f"{name} is no longer set up. Fix: {_sign_in_command(name)}")
        if finding is None:
            self._found.pop(name, None)
            return
        self._found[name] = finding
        if isinstance(finding, RuntimeOffer):
            if isinstance(earlier, UnavailableRuntime):
                self._log(f"{name} is offered again.")
            return
        is_lost = isinstance(earlier, RuntimeOffer)
        is_expected = name in self._watched or name in self._grant.runtimes
        if is_lost or (is_expected and finding != earlier):
            fix = f" Fix: {finding.fix}" if finding.fix else ""
            self._log(f"{name} is not offered. {finding.reason}{fix}")
        if is_lost and name not in self._watched:
            self._watched.add(name)
            self._start(self._watch(name))

    def _unless_refused(
        self, finding: RuntimeOffer | UnavailableRuntime | None
    ) -> RuntimeOffer | UnavailableRuntime | None:
        if isinstance(finding, UnavailableRuntime):  # so a probe will also see it mended
            self._refused.pop(finding.id, None)
        elif finding and self._is_still_refused(finding.id):
            return _refusal(finding.id)
        return finding

    def _is_still_refused(self, name: str) -> bool:
        if name not in self._refused:
            return False
        state, retry_at = self._refused[name]
        return time.monotonic() < retry_at and state == _sign_in_state(name)

    async def _watch(self, name: str) -> None:
        """Probe a runtime that was lost until it is back, and at once after a new sign-in."""
        try:
            for pause in _WATCH_PAUSES:
                state = _sign_in_state(name)
                for _ in range(pause):
                    await asyncio.sleep(1)
                    if state != _sign_in_state(name):
                        break
                if not self.is_offered(name):
                    await self.detect([name])
                if self.is_offered(name):
                    return
        finally:
            self._watched.discard(name)

    async def _answer(self, question: DetectOffers) -> None:
        try:
            config = grant_policy.load_owner_config()
            names = grant_policy.granted_runtimes(self._grant, config)
            agents = list(runtime_entries(config.settings))
        except SobaError:
            names, agents = [], []
        if question.runtimes is not None:
            names = [name for name in names if name in question.runtimes]
        # Probing an agent starts processes, and the models of one that works seldom change.
        skips_agents = question.family == "model"
        names = [n for n in names if not (n in agents and (skips_agents or self.is_offered(n)))]
        # Each by itself, so that one that hangs does not hold back the others.
        probes = {name: self._start(self._probe_and_note_speed(name)) for name in names}
        if awaited := [task for name, task in probes.items() if name not in self._slow]:
            await asyncio.wait(awaited, timeout=_ANSWER_SECONDS)
            self._slow |= {name for name, task in probes.items() if not task.done()}
        self.answered = (*self.answered, question.id)[-_MAX_ANSWERS:]
        self._on_change()

    async def _probe_and_note_speed(self, name: str) -> None:
        begun = time.monotonic()
        await self.detect([name])
        if time.monotonic() - begun < _ANSWER_SECONDS:
            self._slow.discard(name)

    def _start(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _by_id(report: MachineOffers) -> dict[str, RuntimeOffer | UnavailableRuntime]:
    return {one.id: one for one in report.offers} | {one.id: one for one in report.withheld}


def _refusal(name: str) -> UnavailableRuntime:
    return UnavailableRuntime(name, "Its sign-in or key was refused.", _sign_in_command(name))


def _sign_in_command(name: str) -> str:
    try:
        return sign_in_command(grant_policy.load_owner_config(), name)
    except SobaError:
        return sign_in_command(None, name)


def _sign_in_state(name: str) -> object:
    try:
        return sign_in_state(grant_policy.load_owner_config(), name)
    except SobaError:
        return None
