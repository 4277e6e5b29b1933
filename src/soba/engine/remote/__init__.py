"""Runs whose app is elsewhere: events on their way out, and replies on their way in."""
