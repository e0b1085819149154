"""spark-submit jobs/components_job.py --help"""

from kithgraph.cli.main import main

if __name__ == "__main__":
    main("components")
