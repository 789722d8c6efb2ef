"""Code shared by the scripts. Each script adds scripts/ to `sys.path`, so it runs from any working directory."""
