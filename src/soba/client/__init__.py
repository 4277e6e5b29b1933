"""The client of a hub: a session whose runs are served on another machine."""
