"""The library in place of the command: trains three algorithms on a registered dataset, and compares them.

python pipelines/compare_algorithms.py DATASET [UPDATES]
"""

import sys

import offline_rl as orl


def compare(dataset, updates=2000):
    algorithms = [orl.BC(), orl.MARWIL(), orl.CQL()]
    runs = [
        orl.train(orl.Job(dataset=dataset, algorithm=algorithm, training={"updates": updates}))
        for algorithm in algorithms
    ]
    return orl.report(*runs, out="comparison.html")


if __name__ == "__main__":
    print(compare(*sys.argv[1:]))
