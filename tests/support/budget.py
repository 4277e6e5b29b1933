"""A grant's budget with no worker around it, and local runs that it pays for."""

import json

from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.worker.grant_budget import GrantBudget
from soba.worker.grants import Grant, SpendingLedger, worker_folder


class Allowance:
    def __init__(self, dollars):
        grant = Grant(id="g", hub="", app="", token="", folder="", monthly_budget=dollars)
        home = load().home
        self.path = worker_folder(home) / "g/spending.json"
        self.ledger = SpendingLedger(home, grant)
        self.budget = GrantBudget(self.ledger, self.ledger.add)

    @property
    def on_disk(self):
        return sum(json.loads(self.path.read_text())["months"].values())

    def open(self, overrides, **options):
        return open_local(load(overrides=overrides), SessionOptions(budget=self.budget, **options))

    async def run(self, overrides, prompt="Do the task", cancel_at=None, **options):
        """The events of one run, which is cancelled at the first event of the type `cancel_at`."""
        events = []

        def listen(event):
            events.append(event)
            if event.type == cancel_at:
                session.cancel()

        async with self.open(overrides, **options) as session:
            await session.run(prompt, listen)
        return events
