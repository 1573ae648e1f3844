"""The nightly job: append the new log, train from the deployed policy, compare the two, and promote only if better.

python pipelines/nightly.py NEW_LOG JOB.yaml POLICY

The job's dataset must have been imported once, with its columns' roles.
"""

import sys

import offline_rl as orl


def nightly(new_log, job, policy_name):
    """Returns the version that it promoted, or None."""
    if job.evaluation.holdout is None:
        raise orl.InputError("The job needs an evaluation.holdout, such as 0.2, to compare the policies on.")
    dataset = orl.import_dataset(new_log, name=job.dataset, append=True)
    try:
        deployed = orl.find_policy(policy_name)
    except orl.NotFound:
        deployed = None
    run = orl.train(job.model_copy(update={"init": deployed and deployed.reference}))
    summary = run.summary()
    print(summary["verdict_text"], summary["report"])
    decision = summary["verdict"] and summary["verdict"]["decision"]
    if deployed is None:
        is_better = decision == "better"
    else:
        # Only the episodes that neither policy was trained on count.
        comparison = orl.compare(run, deployed.reference, dataset)
        print(comparison.verdict_text)
        is_better = comparison.meets("better") and decision != "worse"
    return orl.promote(run, name=policy_name) if is_better else None


if __name__ == "__main__":
    new_log, job_file, policy_name = sys.argv[1:]
    promoted = nightly(new_log, orl.load_job(job_file), policy_name)
    print("Nothing was promoted." if promoted is None else f"Promoted {promoted.reference}.")
