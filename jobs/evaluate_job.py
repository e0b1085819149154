"""spark-submit jobs/evaluate_job.py --help"""

from kithgraph.cli.main import main

if __name__ == "__main__":
    main("evaluate")
