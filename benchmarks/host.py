"""The same as `qgemm bench host`."""

from qgemm.cli import main

raise SystemExit(main(["bench", "host"]))
