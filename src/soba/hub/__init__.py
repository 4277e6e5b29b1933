"""The hub: the server that apps call and workers connect to. It never imports `tools`."""
