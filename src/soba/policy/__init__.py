"""The permission policy: whether an action is allowed, needs approval or is denied."""
