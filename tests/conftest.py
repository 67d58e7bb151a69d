pytest_plugins = ["pytester", "trio_lifecycle.testing.plugin"]
