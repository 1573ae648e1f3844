"""The nightly job: append the new log, train from the deployed policy, compare the two, and promote only if better.

python pipelines/nightly.py NEW_LOG DATASET POLICY [KEY=VALUE ...]

The dataset must have been imported once, with its columns' roles. Each KEY=VALUE is a job's setting, in YAML.
"""

import sys

import yaml

import offline_rl as orl


def nightly(new_log, dataset_name, policy_name, **settings):
    """Returns the version that it promoted, or None."""
    dataset = orl.import_dataset(new_log, name=dataset_name, append=True)
    try:
        deployed = orl.find_policy(policy_name)
    except orl.NotFound:
        deployed = None
    run = orl.train(orl.Job(dataset=dataset, init=deployed, **settings))
    summary = run.summary()
    print(summary["verdict_text"], summary["report"])
    if deployed is None:
        is_better = summary["verdict"]["decision"] == "better"
    else:
        # Only the episodes that neither policy was trained on count.
        comparison = orl.compare(run, deployed.reference, dataset)
        print(comparison.verdict_text)
        is_better = comparison.meets("better")
    return orl.promote(run, name=policy_name) if is_better else None


if __name__ == "__main__":
    pairs = (argument.split("=", 1) for argument in sys.argv[4:])
    promoted = nightly(*sys.argv[1:4], **{key: yaml.safe_load(value) for key, value in pairs})
    print("Nothing was promoted." if promoted is None else f"Promoted {promoted.reference}.")
