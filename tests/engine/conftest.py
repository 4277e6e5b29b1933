from support.every_runtime import agent  # noqa: F401
