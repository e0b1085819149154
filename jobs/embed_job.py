"""spark-submit jobs/embed_job.py --help"""

from kithgraph.cli.main import main

if __name__ == "__main__":
    main("embed")
