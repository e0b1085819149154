"""`python -m kithgraph`."""

from kithgraph.cli.main import main

main()
