"""Play many random cases, across cores: python -m tests.model --cases 1000000 --jobs 2."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from .play import FAST_PATH, GENERATORS, play_batch, summary

BATCH = 500


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="the first seed; the others count up")
    parser.add_argument("--kind", choices=GENERATORS, help="by default, the seeds take turns")
    options = parser.parse_args()
    kinds = [options.kind] if options.kind else list(GENERATORS)
    if options.cases < 1 or options.jobs < 1:
        parser.error("--cases and --jobs must be at least 1")
    seeds = range(options.seed, options.seed + options.cases)
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    began, total, reached = time.monotonic(), 0, Counter()
    # Cases raise signals, so each job needs the main thread of a process of its own.
    pool = ProcessPoolExecutor(options.jobs)
    try:
        for played, counts, failure in pool.map(partial(play_batch, kinds), batches):
            total += played
            reached += counts
            if failure:
                sys.exit(failure)
            if total % (20 * BATCH) == 0:
                print(f"{total:,} of {len(seeds):,}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{total:,} cases passed in {time.monotonic() - began:.0f} s; {summary(reached)}")
    print(f"{FAST_PATH}: {reached[FAST_PATH]:,} times")


if __name__ == "__main__":
    main()
