"""Says why nothing could serve a request: to the app, and as a cause for the operator."""

from collections.abc import Collection

from soba.core.offers import MachineOffers, RejectedRuntime
from soba.hub.billing import WithheldProvider
from soba.hub.ending_causes import Ending
from soba.hub.user_offers import UserOffers

NO_MACHINE = RejectedRuntime("*", "No machine is paired for this user.")
NO_PROVIDER = RejectedRuntime(
    "*", "The hub has no hosted provider. Fix: ask the hub's operator to add one"
)


def wants_machine(
    accept: Collection[str], runtimes: Collection[str] | None, hosted: MachineOffers
) -> bool:
    """Whether a missing machine bears on a request, which may ask only for the hub's providers."""
    if "hosted" not in accept:
        return True
    providers = {one.id for one in hosted.offers} | {one.id for one in hosted.withheld}
    return set(accept) != {"hosted"} and not (runtimes and providers.issuperset(runtimes))


def lacks_provider(accept: Collection[str], hosted: MachineOffers) -> bool:
    """Whether a request accepts `hosted` on a hub that has no provider set up."""
    return "hosted" in accept and not (hosted.offers or hosted.withheld)


def cause_of_no_match(
    offers: UserOffers,
    accept: Collection[str],
    runtimes: Collection[str] | None,
    *,
    matches_offline: bool,
) -> Ending:
    """Choose one cause. The hub's own come first, as those are the operator's to fix.

    `matches_offline` is whether a machine that is offline would have served the request.
    """
    if "hosted" in accept:
        withheld = [
            one
            for one in offers.hosted.withheld
            if isinstance(one, WithheldProvider) and (runtimes is None or one.id in runtimes)
        ]
        is_offered = any(runtimes is None or one.id in runtimes for one in offers.hosted.offers)
        if withheld and not is_offered:
            # One that only a budget withholds is working, and so is the nearest to serving.
            return min((one.ending for one in withheld), key=lambda one: bool(one.provider))
    if not (matches_offline or wants_machine(accept, runtimes, offers.hosted)):
        return Ending("no_provider" if lacks_provider(accept, offers.hosted) else "no_runtime")
    if matches_offline or (offers.machines and not any(one.online for one in offers.machines)):
        return Ending("machine_offline")
    has_hosted = "hosted" in accept and offers.hosted.offers
    return Ending("no_runtime" if offers.machines or has_hosted else "no_machine")
