"""Support for runs served through a hub: sending their events, and awaiting replies."""
